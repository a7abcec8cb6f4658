// Reading a batch on the device. Nothing here trusts an id or an offset.
#pragma once

#include "cuda/warp.cuh"

namespace tbegen::cuda {

constexpr int64_t kNoId = -2;  // not kPrunedId, which counts in a mean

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

TBEGEN_INLINE void report_non_finite(const FaultSink& sink, int table, int64_t id) {
  atomicMax(sink.refused, rank_of(table));
  atomicMax(sink.refused + 1 + table, rank_of(id));
  *static_cast<volatile int*>(sink.host_flag) = 1;
}

// A kernel does this beside its own work.
TBEGEN_INLINE void check_offsets(const BatchArgs& args) {
#pragma unroll 1
  for (int64_t i = thread_in_grid(); i <= args.bags; i += int64_t(gridDim.x) * kBlock) {
    if (!offset_is_valid(args.offsets, i, args.bags, args.ids)) {
      report(args.sink, &args.sink.faults->offset, 0, i, args.offsets[i], args.ids);
    }
  }
}

// Shares are equal in ids plus bags, so that a feature with long bags is spread over more warps.
// Whatever the offsets hold, the shares together cover every bag. The whole warp calls this.
TBEGEN_INLINE int first_bag_of_share(const BatchArgs& args, int share) {
  if (share == 0) return 0;
  if (share >= args.shares) return args.bags;
  const int guess = share * args.bags_for_warp;  // right if all bags are equally long
  const uint64_t start = uint64_t(guess) * (uint32_t(args.ids) + uint32_t(args.bags));
  const auto passed = [&](int bag) {
    return uint64_t(uint32_t(args.offsets[bag]) + uint32_t(bag)) * uint32_t(args.bags) >= start;
  };
  const int low = greater(guess - kWarp / 2, 0), high = lesser(low + kWarp, args.bags);
  const int near = first_passed(low, high, passed);
  if (low < near && near < high) return near;
  return first_passed(near == low ? 0 : high, near == low ? low : args.bags, passed);
}

// Up to 32 neighbouring bags of one segment.
struct Bags {
  int table;
  int count;
  int64_t value_offset;  // of the first
  int64_t value_stride;
  Range ids;  // of the bag with this lane's number; beyond `count`, empty and at the end
};

// Calls f(bags) until the share is covered. Where offsets are malformed, all of `bags` are empty.
// The whole warp calls this.
template <class F>
TBEGEN_INLINE void each_bags(const BatchArgs& args, int64_t share, F f) {
  if (share >= args.shares) return;
  int first = first_bag_of_share(args, int(share));
  const int stop = first_bag_of_share(args, int(share) + 1);
  while (first < stop) {
    const int size = args.batch_size;
    const int number = size ? first / size : last_reached(args.segment_count, [&](int s) {
      return args.segments[s].first_bag <= first;
    });
    const Segment& segment = args.segments[number];
    const int before = first - (size ? number * size : int(segment.first_bag));
    const int count =
        lesser(lesser(kWarp, stop - first), (size ? size : int(segment.bags)) - before);
    const int64_t begin = args.offsets[first + lesser(lane_in_warp(), count)];
    const int64_t end = args.offsets[first + lesser(lane_in_warp() + 1, count)];
    const bool valid = __all_sync(kWholeWarp, 0 <= begin && begin <= end && end <= args.ids);
    first += count;
    f(Bags{segment.table, count, segment.value_offset + before * segment.value_stride,
           segment.value_stride, valid ? Range{int(begin), int(end)} : Range{0, 0}});
  }
}

// Without pooling: the table of the id at this position.
TBEGEN_INLINE int table_at(const BatchArgs& args, int position) {
  const auto reached = [&](int s) { return args.offsets[s * args.batch_size] <= position; };
  return args.segments[last_reached(args.segment_count, reached)].table;
}

// The ids at `first`, `first + Step`, ..., with kNoId from `end` on. Widening an id waits for its
// load, so that comes after all the loads.
template <int Step, int N>
TBEGEN_INLINE void read_ids(IdArray indices, int first, int end, int64_t (&ids)[N]) {
  const auto read_as = [&](auto zero) {
    decltype(zero) stored[N];
#pragma unroll
    for (int u = 0; u < N; ++u) {
      const auto* const from = static_cast<const decltype(zero)*>(indices.data);
      stored[u] = first + u * Step < end ? __ldg(from + first + u * Step) : kNoId;
    }
#pragma unroll
    for (int u = 0; u < N; ++u) ids[u] = stored[u];
  };
  indices.wide ? read_as(int64_t{}) : read_as(int32_t{});
}

// Whether the id is neither padding nor bad.
TBEGEN_INLINE bool has_row(const DeviceTable& table, int64_t id) {
  return uint64_t(id) < table.rows && id != table.padding;
}

// For one of the lanes that read an id: reports or counts it, if it is bad.
TBEGEN_INLINE void judge_id(const BatchArgs& args, int table, int position, int64_t id,
                            unsigned long long* skipped) {
  const DeviceTable& described = args.tables[table];
  if (uint64_t(id) < described.rows || described.encoding.is_pruned_id(id)) return;
  if (!args.skip_bad_ids) {
    report(args.sink, &args.sink.faults->id, table, position, id, described.rows);
  } else if (skipped) {
    atomicAdd(skipped, 1ull);
  }
}

}  // namespace tbegen::cuda
