// Summing a row's gradient from its sorted occurrences.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/pack.cuh"
#include "cuda/width.cuh"

namespace tbegen::cuda {

// Adds occurrences `begin`, `begin + Step`, ... before `end` to `total`, in that order.
template <bool Aligned, int Step, class Grad, int N>
TBEGEN_INLINE void add_occurrences(const Occurrence* occurrences, const Grad* grad, int begin,
                                   int end, Floats<N>& total) {
  constexpr int kInFlight = Aligned ? 4 : 1;
  for (int i = begin; i < end; i += kInFlight * Step) {
    Occurrence from[kInFlight] = {};
    Pack<Grad, N> rows[kInFlight] = {};
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (i + u * Step < end) from[u] = occurrences[i + u * Step];
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (i + u * Step < end)
        rows[u] = Pack<Grad, N>::template load<true, Aligned>(grad + from[u].grad_offset);
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) add_scaled(total, from[u].scale, rows[u]);
  }
}

template <class Config, class W, int Step = 1>
TBEGEN_INLINE Floats<W::kVector> sum_occurrences(const UpdateArgs& args, const DeviceTable& table,
                                                 Range range, int column) {
  using Grad = typename Config::Output;
  const Grad* const grad = static_cast<const Grad*>(args.grad) + column;
  Floats<W::kVector> total{};
  if (Pack<Grad, W::kVector>::is_aligned(table.grad_address_bits)) {
    add_occurrences<true, Step>(args.occurrences, grad, range.begin, range.end, total);
  } else {
    add_occurrences<false, Step>(args.occurrences, grad, range.begin, range.end, total);
  }
  return total;
}

// A run's first slice, and then the sums that `sum_slices` left for its others, in order.
template <class Config, class W>
TBEGEN_INLINE Floats<W::kVector> sum_run(const UpdateArgs& args, const DeviceTable& table,
                                         Range run, int column) {
  const int first_end = run.end - run.begin < kSlice ? run.end : run.begin + kSlice;
  auto total = sum_occurrences<Config, W>(args, table, {run.begin, first_end}, column);
#pragma unroll 4
  for (int start = first_end; start < run.end; start += kSlice) {
    const float* const partial = args.partials + int64_t(start / kSlice) * args.row_stride + column;
    add_scaled(total, 1.f, Pack<float, W::kVector>::template load<true>(partial));
  }
  return total;
}

// The first i in [low, high) for which `passed(i)`, or `high`; once true, it must stay true.
// The whole warp calls this with the same arguments, and tries 32 places at a time.
template <class F>
TBEGEN_INLINE int first_passed(int low, int high, F passed) {
  while (low < high) {
    const int step = ceil_div(high - low, kWarp);
    const int place = low + int(threadIdx.x % kWarp + 1) * step - 1;
    const unsigned votes = __ballot_sync(kWholeWarp, place >= high || passed(place));
    if (votes == 0) return high;
    low += (__ffs(votes) - 1) * step;
    high = low + step - 1 < high ? low + step - 1 : high;
  }
  return low;
}

TBEGEN_INLINE int table_of_key(const UpdateArgs& args, uint64_t key) {
  return last_reached(args.table_count, [&](int t) { return args.tables[t].first_key <= key; });
}

// Sums every slice but the first of each hot row. A warp takes a window of kSlice sorted entries.
// At most one such slice starts in it, and belongs to the run that the window starts in.
template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, 1) sum_slices(const __grid_constant__ UpdateArgs args) {
  const int window = int(thread_in_grid() / kWarp);
  if (window == 0 || window >= ceil_div(args.count, kSlice) || args.step->dropped) return;
  const int window_start = window * kSlice;
  const uint64_t key = args.keys[window_start];
  if (key == args.no_key || args.keys[window_start - 1] != key) return;

  const int run_start =
      first_passed(0, window_start - 1, [&](int i) { return args.keys[i] == key; });
  const int begin = run_start + ceil_div(window_start - run_start, kSlice) * kSlice;
  const int limit = begin + kSlice < args.count ? begin + kSlice : args.count;
  const int end = first_passed(begin, limit, [&](int i) { return args.keys[i] != key; });
  if (begin >= end) return;

  const DeviceTable& table = args.tables[table_of_key(args, key)];
  Widths::choose(table.width, [&](auto width) {
    using W = decltype(width);
    for (int tile = 0; tile < W::kTiles; ++tile) {
      const int column = W::column(tile);
      // The warp's groups take the occurrences in turn.
      const Range share{begin + W::group_in_warp(), W::holds(column) ? end : 0};
      auto total = sum_occurrences<Config, W, W::kGroupsPerWarp>(args, table, share,
                                                                 W::holds(column) ? column : 0);
#pragma unroll
      for (int distance = W::kLanes; distance < kWarp; distance *= 2) {
#pragma unroll
        for (float& x : total.at) x += __shfl_xor_sync(kWholeWarp, x, distance);
      }
      if (W::group_in_warp() == 0 && W::holds(column)) {
        store_anywhere(args.partials + int64_t(window) * args.row_stride + column, total);
      }
    }
  });
}

}  // namespace tbegen::cuda
