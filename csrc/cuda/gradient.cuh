// Summing a row's gradient from its sorted occurrences. The order of a sum depends only on the
// row's width and the number of its occurrences.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/width.cuh"

namespace tbegen::cuda {

// A slice's, in shared memory.
struct Occurrences {
  uint32_t sources[kSlice];
  float scales[kSlice];
};

TBEGEN_INLINE float* staging_row(const UpdateArgs& args) {
  return args.staging + warp_in_grid() * args.row_stride;
}

template <class Config>
TBEGEN_INLINE const auto& step_of(const UpdateArgs& args, int table) {
  return static_cast<const TableStep<typename Config::Optimizer>*>(args.steps)[table];
}

template <int N, Access How = Access::kPlain>
TBEGEN_INLINE Floats<N> load_floats(const float* from) {
  return bit_cast<Floats<N>>(Pack<float, N>::template load<How>(from));
}

template <Access How = Access::kPlain, int N>
TBEGEN_INLINE void store_floats(float* to, const Floats<N>& values) {
  pack_of<float>(values).template store<How>(to);
}

// One lane's columns of the output's gradient.
template <class Config, class W, bool Aligned>
struct Gradient {
  using Row = Pack<typename Config::Output, W::kVector>;
  using Winners = Pack<int32_t, W::kVector>;
  static constexpr bool kIsMax = Config::kPooling == Pooling::kMax;
  static constexpr int kWords = Row::kWords + (kIsMax ? Winners::kWords : 0);
  // The tuning counts rows of up to 16 bytes a lane.
  static constexpr int kInFlight =
      greater(Config::CudaTuning::kUpdateRows * (Aligned ? 4 : 2) / greater(kWords, 4), 1);
  // There, no table's row takes registers.
  static constexpr int kInFlightInSlice = kIsMax ? kInFlight + 1 : 2 * kInFlight;

  const typename Config::Output* columns;
  const int32_t* winners;  // of those columns

  TBEGEN_INLINE Row load(uint32_t source) const {
    constexpr bool kIsShared = Config::kPooling != Pooling::kNone;  // by a bag's ids
    return Row::template load<kIsShared ? Access::kReadOnly : Access::kOnce, Aligned>(columns +
                                                                                      source);
  }

  // Occurrences `begin`, `begin + Step`, ... before `end`, in that order. The first one's source is
  // given, so that its row need not wait for a load. `scales` may be null.
  template <int Step, int InFlight>
  TBEGEN_INLINE Floats<W::kVector> sum(uint32_t first_source, const uint32_t* sources,
                                       const float* scales, int begin, int end) const {
    Floats<W::kVector> total{};
#pragma unroll 1
    for (int i = begin; i < end; i += InFlight * Step) {
      uint32_t from[InFlight] = {first_source};
      Row rows[InFlight] = {};
      [[maybe_unused]] Winners won[InFlight] = {};
      unrolled<InFlight>([&](auto u) {
        if (u ? i + u * Step < end : i > begin) from[u] = sources[i + u * Step];
      });
      unrolled<InFlight>([&](auto u) {
        if (i + u * Step >= end) return;
        rows[u] = load(from[u]);
        if constexpr (kIsMax) {
          won[u] = Winners::template load<Access::kReadOnly, Aligned>(winners + from[u]);
        }
      });
      unrolled<InFlight>([&](auto u) {
        const float scale = scales && i + u * Step < end ? scales[i + u * Step] : 1.f;
        unrolled<W::kVector>([&](auto k) {
          if constexpr (kIsMax) {
            // Not a product with 0, which would pass a loser an infinite gradient as NaN.
            total.at[k] += won[u].words[k] == bit_cast<uint32_t>(scale) ? rows[u][k] : 0.f;
          } else {
            total.at[k] += scale * rows[u][k];
          }
        });
      });
    }
    return total;
  }
};

// Returns f(gradient).
template <class Config, class W, class F>
TBEGEN_INLINE Floats<W::kVector> with_gradient(const UpdateArgs& args, int table, int column, F f) {
  using Output = typename Config::Output;
  const Output* const columns = static_cast<const Output*>(args.grad) + column;
  const int32_t* const winners =
      Config::kPooling == Pooling::kMax ? args.winners + column : nullptr;
  const uint32_t bits = args.grad_bits | (args.tables[table].value_bits & args.value_mask);
  if (Pack<Output, W::kVector>::is_aligned(bits * sizeof(Output))) {
    return f(Gradient<Config, W, true>{columns, winners});
  }
  return f(Gradient<Config, W, false>{columns, winners});
}

template <class Config, class W>
TBEGEN_INLINE Floats<W::kVector> sum_run(const UpdateArgs& args, const Run& run, int column) {
  return with_gradient<Config, W>(args, run.table, column, [&](auto gradient) {
    return gradient.template sum<1, decltype(gradient)::kInFlight>(
        run.source, args.work.sources, args.work.scales, run.first, run.first + run.length);
  });
}

// These columns of a short run's sum, or of a long one's that `sum_slice` has completed.
template <class Config, class W>
TBEGEN_INLINE Floats<W::kVector> total_of(const UpdateArgs& args, const Run& run, int column) {
  return run.length ? sum_run<Config, W>(args, run, column)
                    : load_floats<W::kVector>(staging_row(args) + column);
}

// For each tile, adds up what `share(column)` gives in each lane group, and stores it in `row`.
template <class W, Access How, class F>
TBEGEN_INLINE void sum_over_groups(float* row, F share) {
#pragma unroll 1
  for (int tile = 0; tile < W::kTiles; ++tile) {
    const int column = W::column(tile);
    Floats<W::kVector> total = W::holds(column) ? share(column) : Floats<W::kVector>{};
#pragma unroll
    for (int distance = W::kLanes; distance < kWarp; distance *= 2) {
#pragma unroll
      for (float& x : total.at) x += __shfl_xor_sync(kWholeWarp, x, distance);
    }
    if (W::group_in_warp() == 0 && W::holds(column)) store_floats<How>(row + column, total);
  }
}

// In runs of several slices, two first slices start at least kSlice apart, and so do two others.
TBEGEN_INLINE float* partial_sum(const UpdateArgs& args, const Slice& run, int number) {
  return args.partials +
         int64_t(2 * (run.first / kSlice + number) + (number == 0)) * args.row_stride;
}

// Whether this warp's slice is the last of its run to finish. It may then read the others' sums.
TBEGEN_INLINE bool arrives_last(const UpdateArgs& args, const Slice& slice) {
  __threadfence();
  __syncwarp();
  int before = 0;
  if (lane_in_warp() == 0) before = atomicAdd(args.work.arrivals + slice.first / kSlice, 1);
  if (__shfl_sync(kWholeWarp, before, 0) < (slice.length - 1) / kSlice) return false;
  __threadfence();
  return true;
}

// The warp sums a slice, its lane groups taking the occurrences in turn. Returns whether that
// completed the run, whose sum is then in the staging row. Partial sums are added by their numbers,
// so it does not matter which slice finishes last.
template <class Config, class Widths>
TBEGEN_INLINE bool sum_slice(const UpdateArgs& args, const Slice& slice, int width,
                             Occurrences& staged) {
  const int begin = slice.first + slice.number * kSlice;
  const int count = lesser(kSlice, slice.first + slice.length - begin);
#pragma unroll
  for (int first = 0; first < kSlice; first += kWarp) {
    const int i = first + lane_in_warp(), from = begin + lesser(i, count - 1);
    staged.sources[i] = __ldg(args.work.sources + from);
    staged.scales[i] = args.work.scales ? __ldg(args.work.scales + from) : 1.f;
  }
  __syncwarp();

  bool is_complete = false;
  Widths::choose(width, [&](auto width_type) {
    using W = decltype(width_type);
    constexpr int kGroups = W::kGroupsPerWarp;
    const int slices = ceil_div(slice.length, kSlice);
    float* const row = slices == 1 ? staging_row(args) : partial_sum(args, slice, slice.number);
    sum_over_groups<W, Access::kBetweenBlocks>(row, [&](int column) {
      return with_gradient<Config, W>(args, slice.table, column, [&](auto gradient) {
        constexpr int kInFlight = lesser(decltype(gradient)::kInFlightInSlice, kSlice / kGroups);
        return gradient.template sum<kGroups, kInFlight>(staged.sources[W::group_in_warp()],
                                                         staged.sources, staged.scales,
                                                         W::group_in_warp(), count);
      });
    });
    is_complete = slices == 1 || arrives_last(args, slice);
    if (slices == 1 || !is_complete) return;
    sum_over_groups<W, Access::kBetweenBlocks>(staging_row(args), [&](int column) {
      constexpr int kInFlight = greater(16 / W::kVector, 1);
      Floats<W::kVector> total{};
#pragma unroll 1
      for (int first = W::group_in_warp(); first < slices; first += kInFlight * kGroups) {
        Pack<float, W::kVector> partials[kInFlight] = {};
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) {
          if (first + u * kGroups >= slices) continue;
          const float* const partial = partial_sum(args, slice, first + u * kGroups) + column;
          partials[u] = Pack<float, W::kVector>::template load<Access::kBetweenBlocks>(partial);
        }
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) add_scaled(total, 1.f, partials[u]);
      }
      return total;
    });
  });
  return is_complete;
}

}  // namespace tbegen::cuda
