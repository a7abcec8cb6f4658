// The CUDA lookup and its per-sample weights' gradient. A block serves one feature, with that
// feature's own number of lanes for a row, so mixed widths fill their warps in one launch.
#pragma once

#include "common/math.h"
#include "cuda/rows.cuh"
#include "cuda/width.cuh"

namespace tbegen::cuda {

constexpr int kRowsInFlight = 4;
constexpr int64_t kNoId = -2;  // not kPrunedId, which counts in a mean

template <class W>
TBEGEN_INLINE int64_t group_in_feature(const Feature& feature) {
  return (int64_t(blockIdx.x - feature.first_block) * kBlock + threadIdx.x) / W::kLanes;
}

// One lane's columns of one feature's bags.
template <class Config, class W>
struct Pooler {
  using Reader = Rows<Config, W>;
  using Row = typename Reader::Row;

  const BatchArgs& args;
  const Feature& feature;
  int column;
  unsigned long long* skipped;

  struct InFlight {
    Row rows[kRowsInFlight];
    float scales[kRowsInFlight];
    int found;
  };

  // Widening an id waits for its load, so that comes after all the loads.
  template <class Id>
  TBEGEN_INLINE void read_ids(const int (&positions)[kRowsInFlight],
                              int64_t (&ids)[kRowsInFlight]) const {
    Id stored[kRowsInFlight] = {};
#pragma unroll
    for (int u = 0; u < kRowsInFlight; ++u) {
      if (positions[u] >= 0) stored[u] = static_cast<const Id*>(args.indices.data)[positions[u]];
    }
#pragma unroll
    for (int u = 0; u < kRowsInFlight; ++u) ids[u] = positions[u] < 0 ? kNoId : stored[u];
  }

  // Starts loading the rows at these positions; -1, padding and bad ids give zeros.
  TBEGEN_INLINE InFlight fetch(const int (&positions)[kRowsInFlight]) const {
    InFlight got{};
    int64_t ids[kRowsInFlight];
    // Every id is asked for before any row, so that their latencies overlap.
    args.indices.wide ? read_ids<int64_t>(positions, ids) : read_ids<int32_t>(positions, ids);
    bool suspect = false;
#pragma unroll
    for (int u = 0; u < kRowsInFlight; ++u) {
      const bool counts = Reader::counts(feature, ids[u]);
      suspect |= !counts && positions[u] >= 0;
      if (!counts) continue;
      got.rows[u] = Reader::load(Reader::address_of(feature, ids[u]), column);
      got.scales[u] = args.sample_weights ? args.sample_weights[positions[u]] : 1.f;
      ++got.found;
    }
    if (suspect && column == 0) {
#pragma unroll
      for (int u = 0; u < kRowsInFlight; ++u) {
        if (positions[u] >= 0) judge_id(args, feature, positions[u], ids[u], skipped);
      }
    }
    return got;
  }

  TBEGEN_INLINE void write(int bag, const Floats<W::kVector>& total) const {
    store_anywhere(static_cast<typename Config::Output*>(args.values) + feature.value_offset +
                       bag * feature.value_stride + column,
                   total);
  }

  TBEGEN_INLINE void pool(int bag) const {
    const Range ids = ids_of_bag(args, feature, bag);
    Floats<W::kVector> total{};
    int count = 0;
    for (int i = ids.begin; i < ids.end; i += kRowsInFlight) {
      int positions[kRowsInFlight];
#pragma unroll
      for (int u = 0; u < kRowsInFlight; ++u) positions[u] = i + u < ids.end ? i + u : -1;
      const InFlight got = fetch(positions);
#pragma unroll
      for (int u = 0; u < kRowsInFlight; ++u) add_scaled(total, got.scales[u], got.rows[u]);
      count += got.found;
    }
    if (Config::kPooling == Pooling::kMean && count > 1) {
      const float share = 1.f / count;
#pragma unroll
      for (float& x : total.at) x *= share;
    }
    write(bag, total);
  }

  // Does nothing, and returns false, unless none of the kShortBags bags has more than one id.
  TBEGEN_INLINE bool pool_short(int first_bag) const {
    static_assert(kShortBags == kRowsInFlight);
    int positions[kShortBags];
    bool all_short = true;
#pragma unroll
    for (int u = 0; u < kShortBags; ++u) {
      const Range ids = ids_of_bag(args, feature, first_bag + u);
      positions[u] = ids.begin < ids.end ? ids.begin : -1;
      all_short &= ids.end - ids.begin <= 1;
    }
    if (!all_short) return false;
    const InFlight got = fetch(positions);
#pragma unroll
    for (int u = 0; u < kShortBags; ++u) {
      Floats<W::kVector> total{};
      add_scaled(total, got.scales[u], got.rows[u]);
      write(first_bag + u, total);
    }
    return true;
  }
};

// A lane group takes one tile of columns, of one bag or of kShortBags.
template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, 1)
    pool_bags(const __grid_constant__ BatchArgs args, int bags_per_group,
              unsigned long long* skipped) {
  const Feature& feature = feature_of_block(args);
  Widths::choose(feature.width, [&](auto width) {
    using W = decltype(width);
    const int64_t group = group_in_feature<W>(feature);
    const int64_t first = group / W::kTiles * bags_per_group;
    const Pooler<Config, W> pooler{args, feature, W::column(int(group % W::kTiles)), skipped};
    if (first >= feature.bags || !W::holds(pooler.column)) return;
    const int end =
        first + bags_per_group < feature.bags ? int(first) + bags_per_group : feature.bags;
    if (end - first == kShortBags && pooler.pool_short(int(first))) return;
    for (int bag = int(first); bag < end; ++bag) pooler.pool(bag);
  });
  check_offsets(args);
}

// Without pooling. Each lane finds one id's row, and then the warp copies those 32 rows.
// All features have one dim, but their formats may differ, so it takes a format at a time.
template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, 1)
    gather_rows(const __grid_constant__ BatchArgs args, int, unsigned long long* skipped) {
  int position = 0;
  const Feature* const feature = locate_id(args, position);
  const int64_t id = feature ? args.indices[position] : kNoId;
  if (feature) judge_id(args, *feature, position, id, skipped);

  Widths::each([&](auto width, int number) {
    using W = decltype(width);
    using Reader = Rows<Config, W>;
    using Row = typename Reader::Row;
    constexpr int kInFlight = W::kLanes < kRowsInFlight ? W::kLanes : kRowsInFlight;

    const bool is_taken = feature && feature->width == number;
    const unsigned taken = __ballot_sync(kWholeWarp, is_taken);
    if (!taken) return;
    unsigned long long address = 0;
    if (is_taken && Reader::counts(*feature, id)) {
      address = uintptr_t(Reader::address_of(*feature, id));
    }
    const int count = kWarp - __clz(taken);
    auto* const out = static_cast<typename Config::Output*>(args.values) +
                      int64_t(__shfl_sync(kWholeWarp, position, 0)) * W::kDim;

    for (int first = 0; first < count; first += kInFlight * W::kGroupsPerWarp) {
      const auto source = [&](int u) { return first + u * W::kGroupsPerWarp + W::group_in_warp(); };
      const void* from[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        from[u] = reinterpret_cast<const void*>(__shfl_sync(kWholeWarp, address, source(u)));
      }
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
          if (taken >> source(u) & 1) store_anywhere(out + source(u) * W::kDim + column, values);
        }
      }
    }
  });
  check_offsets(args);
}

// A lane group takes one bag. `result` starts as zeros.
template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, 1)
    sample_weight_gradient(const __grid_constant__ BatchArgs args, float* result) {
  const Feature& feature = feature_of_block(args);
  Widths::choose(feature.width, [&](auto width) {
    using W = decltype(width);
    using Reader = Rows<Config, W>;
    using Output = typename Config::Output;
    using Grad = Pack<Output, W::kVector>;
    const int64_t bag = group_in_feature<W>(feature);
    if (bag >= feature.bags) return;
    const Range ids = ids_of_bag(args, feature, int(bag));
    const Output* const grad =
        static_cast<const Output*>(args.values) + feature.value_offset + bag * feature.value_stride;
    int count = Config::kPooling == Pooling::kMean ? 0 : 1;
    for (int i = ids.begin; Config::kPooling == Pooling::kMean && i < ids.end; ++i) {
      count += Reader::counts(feature, args.indices[i]);
    }
    for (int i = ids.begin; i < ids.end; ++i) {
      const int64_t id = args.indices[i];
      if (!Reader::counts(feature, id)) continue;
      const void* const address = Reader::address_of(feature, id);
      float dot = 0.f;
      for (int column = W::column(0); column < W::kDim; column += W::kLanes * W::kVector) {
        const auto w = Reader::load(address, column);
        const Grad g = Grad::is_aligned(uintptr_t(grad))
                           ? Grad::template load<true>(grad + column)
                           : Grad::template load<true, false>(grad + column);
#pragma unroll
        for (int k = 0; k < W::kVector; ++k) dot += w[k] * g[k];
      }
      dot = W::across_group(math::Sum{}, dot);
      if (W::lane() == 0) result[i] = dot / count;
    }
  });
}

}  // namespace tbegen::cuda
