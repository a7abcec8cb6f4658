// Reading a batch on the device. Nothing here trusts an id or an offset.
#pragma once

#include <cuda_runtime.h>

#include "cuda/kernels.h"

namespace tbegen::cuda {

constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

TBEGEN_INLINE int64_t thread_in_grid() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }

// The last i in [0, count) for which `reached(i)`, or 0.
template <class F>
TBEGEN_INLINE int last_reached(int count, F reached) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    reached(middle) ? low = middle : high = middle;
  }
  return low;
}

TBEGEN_INLINE void report(const FaultSink& sink, Fault* fault, int table, int64_t position,
                          int64_t value, int64_t limit) {
  if (sink.dropped) atomicExch(sink.dropped, 1);
  if (atomicCAS(&fault->claimed, 0, 1) != 0) return;
  fault->table = table;
  fault->position = position;
  fault->value = value;
  fault->limit = limit;
  *static_cast<volatile int*>(sink.host_flag) = 1;
}

// The batch's first launch does this beside its own work.
TBEGEN_INLINE void check_offsets(const BatchArgs& args) {
  if (!args.is_first) return;
  for (int64_t i = thread_in_grid(); i <= args.bags; i += int64_t(gridDim.x) * kBlock) {
    if (!offset_is_valid(args.offsets, i, args.bags, args.ids)) {
      report(args.sink, &args.sink.faults->offset, 0, i, args.offsets[i], args.ids);
    }
  }
}

TBEGEN_INLINE const Feature& feature_of_block(const BatchArgs& args) {
  return args.features[last_reached(
      args.feature_count, [&](int f) { return args.features[f].first_block <= blockIdx.x; })];
}

struct Range {
  int begin, end;
};

// A malformed bag is empty.
TBEGEN_INLINE Range ids_of_bag(const BatchArgs& args, const Feature& feature, int bag) {
  const int64_t begin = args.offsets[feature.first_bag + bag];
  const int64_t end = args.offsets[feature.first_bag + bag + 1];
  return 0 <= begin && begin <= end && end <= args.ids ? Range{int(begin), int(end)} : Range{0, 0};
}

// Without pooling, each thread takes one id. Returns its feature, or null if there is none left.
// Whatever the offsets hold, the batch's launches together cover every id.
TBEGEN_INLINE const Feature* locate_id(const BatchArgs& args, int& position) {
  const auto start_of = [&](int bag) {
    const int64_t offset = args.offsets[bag];
    return offset < 0 ? 0 : offset < args.ids ? offset : args.ids;
  };
  const Feature& last = args.features[args.feature_count - 1];
  const int64_t i = thread_in_grid() + (args.is_first ? 0 : start_of(args.features[0].first_bag));
  if (i >= (args.is_last ? args.ids : start_of(last.first_bag + last.bags))) return nullptr;
  position = int(i);
  return args.features + last_reached(args.feature_count, [&](int f) {
           return args.offsets[args.features[f].first_bag] <= i;
         });
}

// An id's row, or kNoRow for padding or a bad id.
TBEGEN_INLINE uint32_t row_of(const Feature& feature, int64_t id) {
  return uint64_t(id) < feature.rows && id != feature.padding ? uint32_t(id) : kNoRow;
}

// For one of the lanes that read an id: reports or counts it, if it is bad.
TBEGEN_INLINE void judge_id(const BatchArgs& args, const Feature& feature, int position, int64_t id,
                            unsigned long long* skipped) {
  if (uint64_t(id) < feature.rows || feature.is_pruned_id(id)) return;
  if (!args.skip_bad_ids) {
    report(args.sink, &args.sink.faults->id, feature.table, position, id, feature.rows);
  } else if (skipped) {
    atomicAdd(skipped, 1ull);
  }
}

}  // namespace tbegen::cuda
