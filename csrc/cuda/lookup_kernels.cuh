// The CUDA lookup and its per-sample weights' gradient. A warp gives each feature that feature's
// own number of lanes for a row, so mixed widths take one launch.
#pragma once

#include <algorithm>

#include "common/math.h"
#include "cuda/rows.cuh"
#include "cuda/width.cuh"

namespace tbegen::cuda {

template <class Config>
constexpr int kLookupRows = Config::CudaTuning::kLookupRows;

// The least that a width needs: for its rows in flight and its sum, or to decode a row format.
template <class Config, class W>
constexpr int registers_to_look_up() {
  constexpr int kRowWords = ceil_div(int(sizeof(typename Rows<Config, W>::Row)), 4);
  constexpr int kTotalWords = (Config::kPooling == Pooling::kMax ? 2 : 1) * W::kVector;
  if ((kRowWords + 2) * kLookupRows<Config> + kTotalWords > 32) return 128;
  return std::is_void_v<typename W::Format> ? 0 : 80;
}

template <class Config, class... W>
constexpr int lookup_registers(WidthList<W...>) {
  return std::max({Config::CudaTuning::kLookupRegisters, registers_to_look_up<Config, W>()...});
}

template <class Config, class Widths>
constexpr int kLookupBlocks = blocks_with_registers(lookup_registers<Config>(Widths{}));

// A warp's offsets and checked ids, in shared memory. Lane groups' entries alternate.
template <class Config>
struct Stage {
  static constexpr int kForLane = greater(4, kLookupRows<Config>);
  static constexpr uintptr_t kLeftOut = 0, kPruned = 1;

  uintptr_t rows[kForLane * kWarp];  // addresses, or one of the two above
  float scales[kForLane * kWarp];
  int starts[kWarp + 2];
};

// Pools one tile of columns. Each lane group streams through the ids of its bags, so that rows stay
// in flight across their boundaries. A bag is pooled in the order of its ids.
template <class Config, class W>
class Pooler {
 public:
  TBEGEN_INLINE Pooler(const BatchArgs& args, const Bags& bags, int tile, Stage<Config>& staged)
      : args_(args),
        table_(bags.table),
        column_(W::column(tile)),
        group_(W::group_in_warp()),
        staged_(staged) {
    const int for_group = ceil_div(bags.count, W::kGroupsPerWarp);
    bag_ = lesser(bags.count, group_ * for_group);
    last_bag_ = lesser(bags.count, bag_ + for_group);
    out_ = bags.value_offset + bag_ * bags.value_stride + column_;
    out_stride_ = bags.value_stride;
    bag_end_ = staged.starts[bag_ + 1];
  }

  TBEGEN_INLINE void run(unsigned long long* skipped) {
    const int stop = staged_.starts[last_bag_];
    for (int at = staged_.starts[bag_]; __any_sync(kWholeWarp, at < stop);) {
      const int count = lesser(stop - at, Stage<Config>::kForLane * W::kLanes);
      stage(at, at + count, skipped);
      __syncwarp();
      for (int entry = 0; entry < count; entry += kRows) add_rows(at, entry);
      __syncwarp();
      at += count;
    }
    close_bags(stop);
  }

 private:
  using Reader = Rows<Config, W>;
  static constexpr int kRows = kLookupRows<Config>;
  static constexpr bool kIsMax = Config::kPooling == Pooling::kMax;
  using Winners = Pack<int32_t, W::kVector>;

  static TBEGEN_INLINE Winners no_winners() {
    Winners none;
#pragma unroll
    for (uint32_t& word : none.words) word = uint32_t(kNoWinner);
    return none;
  }

  TBEGEN_INLINE int slot(int entry) const { return entry * W::kGroupsPerWarp + group_; }

  TBEGEN_INLINE void stage(int begin, int end, unsigned long long* skipped) {
    constexpr int kForLane = Stage<Config>::kForLane;
    const DeviceTable table = args_.tables[table_];
    const int lane = W::lane(), first = begin + lane;
    float scales[kForLane];
#pragma unroll
    for (int u = 0; u < kForLane; ++u) {
      const int position = first + u * W::kLanes;
      scales[u] = args_.sample_weights && position < end ? args_.sample_weights[position] : 1.f;
    }
    int64_t ids[kForLane];
    read_ids<W::kLanes>(args_.indices, first, end, ids);
    bool suspect = false;
#pragma unroll
    for (int u = 0; u < kForLane; ++u) {
      const bool counts = Reader::counts(table, ids[u]);
      uintptr_t row = Stage<Config>::kLeftOut;
      if (counts) row = uintptr_t(Reader::address_of(table, ids[u]));
      staged_.rows[slot(u * W::kLanes + lane)] = counts && !row ? Stage<Config>::kPruned : row;
      if (!kIsMax) staged_.scales[slot(u * W::kLanes + lane)] = counts ? scales[u] : 0.f;
      suspect |= !counts && first + u * W::kLanes < end;
    }
    if (suspect && column_ < W::kLanes * W::kVector) {
#pragma unroll 1
      for (int position = first; position < end; position += W::kLanes) {
        judge_id(args_, table_, position, args_.indices[position], skipped);
      }
    }
  }

  TBEGEN_INLINE void add_rows(int at, int entry) {
    typename Reader::Row rows[kRows] = {};
#pragma unroll
    for (int u = 0; u < kRows; ++u) {
      const uintptr_t row = staged_.rows[slot(entry + u)];
      if (row > Stage<Config>::kPruned && W::holds(column_)) {
        rows[u] = Reader::load(reinterpret_cast<const void*>(row), column_);
      }
    }
#pragma unroll
    for (int u = 0; u < kRows; ++u) {
      close_bags(at + entry + u);
      if constexpr (kIsMax) {
        if (staged_.rows[slot(entry + u)] != Stage<Config>::kLeftOut)
          compete(rows[u], at + entry + u);
      } else {
        add_scaled(total_, staged_.scales[slot(entry + u)], rows[u]);
      }
      if constexpr (Config::kPooling == Pooling::kMean) {
        counted_ += staged_.rows[slot(entry + u)] != Stage<Config>::kLeftOut;
      }
    }
  }

  // As in torch, a later id wins only if it is greater, so a NaN wins only by coming first.
  TBEGEN_INLINE void compete(const typename Reader::Row& row, int position) {
    const bool is_first = winners_.words[0] == uint32_t(kNoWinner);
#pragma unroll
    for (int i = 0; i < W::kVector; ++i) {
      if (is_first || row[i] > total_.at[i]) total_.at[i] = row[i], winners_.words[i] = position;
    }
  }

  // Writes the bags that end at or before this position.
  TBEGEN_INLINE void close_bags(int position) {
#pragma unroll 1
    for (; bag_end_ <= position && bag_ < last_bag_; bag_end_ = staged_.starts[++bag_ + 1]) {
      if (Config::kPooling == Pooling::kMean && counted_ > 1) {
        const float share = 1.f / counted_;
#pragma unroll
        for (float& x : total_.at) x *= share;
      }
      if (W::holds(column_)) {
        store_output(static_cast<typename Config::Output*>(args_.values) + out_, total_);
        if (kIsMax && args_.winners) store_output(args_.winners + out_, winners_);
      }
      out_ += out_stride_;
      total_ = {};
      winners_ = no_winners();
      counted_ = 0;
    }
  }

  const BatchArgs& args_;
  const int table_, column_, group_;
  Stage<Config>& staged_;
  int bag_, last_bag_, bag_end_, counted_ = 0;
  int64_t out_, out_stride_;
  Floats<W::kVector> total_{};
  Winners winners_ = no_winners();
};

template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, kLookupBlocks<Config, Widths>)
    pool_bags(const __grid_constant__ BatchArgs args, int parts, unsigned long long* skipped) {
  __shared__ Stage<Config> of_warps[kWarpsPerBlock];
  Stage<Config>& staged = of_warps[warp_in_block()];
  const int64_t share = int64_t(blockIdx.x / parts) * kWarpsPerBlock + warp_in_block();
  each_bags(args, share, [&](const Bags& bags) {
    staged.starts[lane_in_warp()] = bags.ids.begin;
    if (lane_in_warp() == kWarp - 1) staged.starts[kWarp] = staged.starts[kWarp + 1] = bags.ids.end;
    __syncwarp();
    Widths::choose(args.tables[bags.table].width, [&](auto width) {
      using W = decltype(width);
      const int part = blockIdx.x % parts;
      if constexpr (W::kTiles == 1) {
        if (part == 0) Pooler<Config, W>(args, bags, 0, staged).run(skipped);
      } else {
        for (int tile = part; tile < W::kTiles; tile += parts) {
          Pooler<Config, W>(args, bags, tile, staged).run(skipped);
        }
      }
    });
    __syncwarp();
  });
  check_offsets(args);
}

// Without pooling. Each lane finds one id's row, and then the warp copies those 32 rows.
// All features have one dim, but their formats may differ, so it takes a format at a time.
template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, kLookupBlocks<Config, Widths>)
    gather_rows(const __grid_constant__ BatchArgs args, int, unsigned long long* skipped) {
  const bool has_id = thread_in_grid() < args.ids;
  const int position = int(thread_in_grid());
  const int64_t id = has_id ? args.indices[position] : kNoId;
  const int table_number = has_id ? table_at(args, position) : 0;
  const DeviceTable& table = args.tables[table_number];
  if (has_id) judge_id(args, table_number, position, id, skipped);

  Widths::each([&](auto width, int number) {
    using W = decltype(width);
    using Reader = Rows<Config, W>;
    using Row = typename Reader::Row;
    constexpr int kInFlight = lesser(W::kLanes, kLookupRows<Config>);

    const bool is_taken = has_id && table.width == number;
    const unsigned taken = __ballot_sync(kWholeWarp, is_taken);
    if (!taken) return;
    unsigned long long address = 0;
    if (is_taken && Reader::counts(table, id)) address = uintptr_t(Reader::address_of(table, id));
    const int count = kWarp - __clz(taken);
    auto* const out = static_cast<typename Config::Output*>(args.values) +
                      int64_t(position - lane_in_warp()) * W::kDim;

#pragma unroll 1
    for (int first = 0; first < count; first += kInFlight * W::kGroupsPerWarp) {
      const auto source = [&](int u) { return first + u * W::kGroupsPerWarp + W::group_in_warp(); };
      const void* from[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        from[u] = reinterpret_cast<const void*>(__shfl_sync(kWholeWarp, address, source(u)));
      }
#pragma unroll 1
      for (int column = W::column(0); column < W::kDim; column += W::kLanes * W::kVector) {
        Row rows[kInFlight];
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) {
          rows[u] = from[u] ? Reader::load(from[u], column) : Row{};
        }
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) {
          Floats<W::kVector> values;
#pragma unroll
          for (int i = 0; i < W::kVector; ++i) values.at[i] = rows[u][i];
          if (taken >> source(u) & 1) store_output(out + source(u) * W::kDim + column, values);
        }
      }
    }
  });
  check_offsets(args);
}

// The dot products of one bag's gradient with its rows.
template <class Config, class W>
TBEGEN_INLINE void differentiate_bag(const BatchArgs& args, const DeviceTable& table, Range ids,
                                     const typename Config::Output* grad, float* result) {
  using Reader = Rows<Config, W>;
  using Grad = Pack<typename Config::Output, W::kVector>;
  constexpr int kRows = kLookupRows<Config>;
  int count = Config::kPooling == Pooling::kMean ? 0 : 1;
  for (int i = ids.begin; Config::kPooling == Pooling::kMean && i < ids.end; ++i) {
    count += Reader::counts(table, args.indices[i]);
  }
  for (int first = ids.begin; first < ids.end; first += kRows) {
    int64_t found[kRows];
    read_ids<1>(args.indices, first, ids.end, found);
    const void* from[kRows];
#pragma unroll
    for (int u = 0; u < kRows; ++u) {
      from[u] = Reader::counts(table, found[u]) ? Reader::address_of(table, found[u]) : nullptr;
    }
    float dots[kRows] = {};
#pragma unroll 1
    for (int column = W::column(0); column < W::kDim; column += W::kLanes * W::kVector) {
      typename Reader::Row rows[kRows] = {};
#pragma unroll
      for (int u = 0; u < kRows; ++u) {
        if (from[u]) rows[u] = Reader::load(from[u], column);
      }
      const Grad g = Grad::is_aligned(uintptr_t(grad))
                         ? Grad::template load<Access::kReadOnly>(grad + column)
                         : Grad::template load<Access::kReadOnly, false>(grad + column);
#pragma unroll
      for (int u = 0; u < kRows; ++u) {
#pragma unroll
        for (int k = 0; k < W::kVector; ++k) dots[u] += rows[u][k] * g[k];
      }
    }
#pragma unroll
    for (int u = 0; u < kRows; ++u) {
      const float dot = W::across_group(math::Sum{}, dots[u]);
      if (W::lane() == 0 && from[u]) result[first + u] = dot / count;
    }
  }
}

// Lane groups take a warp's bags in turn. `result` starts as zeros.
template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, 1)
    sample_weight_gradient(const __grid_constant__ BatchArgs args, float* result) {
  each_bags(args, warp_in_grid(), [&](const Bags& bags) {
    const DeviceTable& table = args.tables[bags.table];
    Widths::choose(table.width, [&](auto width) {
      using W = decltype(width);
      for (int first = 0; first < bags.count; first += W::kGroupsPerWarp) {
        const int bag = first + W::group_in_warp();
        const Range ids{__shfl_sync(kWholeWarp, bags.ids.begin, bag),
                        __shfl_sync(kWholeWarp, bags.ids.end, bag)};
        if (ids.begin == ids.end) continue;
        const auto* const grad = static_cast<const typename Config::Output*>(args.values) +
                                 bags.value_offset + bag * bags.value_stride;
        differentiate_bag<Config, W>(args, table, ids, grad, result);
      }
    });
  });
}

}  // namespace tbegen::cuda
