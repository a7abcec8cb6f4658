#include "cuda/batch.cuh"
#include "cuda/plan.h"

namespace tbegen::cuda {
namespace {

// Where one batch's ids go among a step's, and where its gradient starts.
struct Target {
  Entries entries;
  int first_entry;
  uint32_t first_source;
};

TBEGEN_INLINE void record(const BatchArgs& args, const Target& target, int table, int position,
                          int64_t id, int64_t value_offset, float share) {
  const Entries& entries = target.entries;
  const int entry = target.first_entry + position;
  const uint32_t source = target.first_source + uint32_t(value_offset);
  const bool counts = table != kNoTable && has_row(args.tables[table], id);
  if (!counts && table != kNoTable) judge_id(args, table, position, id, nullptr);
  entries.keys.set(entry, counts ? args.tables[table].first_key + id : entries.no_key);
  entries.payloads[entry] = entries.scaled ? entry : source;
  if (!entries.scaled) return;
  entries.scaled[entry] = {source,
                           args.sample_weights ? args.sample_weights[position] * share : share};
}

// Each lane takes one id at a time, and finds its bag among the offsets that the lanes hold.
__global__ void __launch_bounds__(kBlock, 1)
    collect_bags(const __grid_constant__ BatchArgs args, Target target, Pooling pooling) {
  each_bags(args, warp_in_grid(), [&](const Bags& bags) {
    const int begin = __shfl_sync(kWholeWarp, bags.ids.begin, 0);
    const int end = __shfl_sync(kWholeWarp, bags.ids.end, kWarp - 1);
    const auto id_at = [&](int position) {
      return position < end && bags.table != kNoTable ? args.indices[position] : kNoId;
    };
    const bool mean = pooling == Pooling::kMean && bags.table != kNoTable;
    int count = 0;
    for (int first = begin; mean && first < end; first += kWarp) {
      const bool counts = has_row(args.tables[bags.table], id_at(first + lane_in_warp()));
      count += __popc(__ballot_sync(kWholeWarp, counts) & first_lanes(bags.ids.end - first) &
                      ~first_lanes(bags.ids.begin - first));
    }
    const float my_share = count ? 1.f / count : 1.f;
    int64_t next_id = id_at(begin + lane_in_warp());
    for (int first = begin; first < end; first += kWarp) {
      const int position = first + lane_in_warp();
      const int64_t id = next_id;
      next_id = id_at(position + kWarp);
      int bag = 0;
#pragma unroll
      for (int jump = kWarp / 2; jump; jump /= 2) {
        bag += __shfl_sync(kWholeWarp, bags.ids.begin, bag + jump) <= position ? jump : 0;
      }
      const float share = __shfl_sync(kWholeWarp, my_share, bag);
      if (position >= end) continue;
      record(args, target, bags.table, position, id, bags.value_offset + bag * bags.value_stride,
             pooling == Pooling::kMax ? bit_cast<float>(position) : share);
    }
  });
  check_offsets(args);
}

__global__ void __launch_bounds__(kBlock, 1)
    collect_ids(const __grid_constant__ BatchArgs args, Target target, int64_t dim) {
  if (const int64_t position = thread_in_grid(); position < args.ids) {
    const int64_t id = args.indices[position];
    record(args, target, table_at(args, int(position)), int(position), id, position * dim, 1.f);
  }
  check_offsets(args);
}

// A block adds to the list of short runs at once, so that neighbours there have one width.
constexpr int kFindWarps = 8;

// Each thread looks at one sorted entry, and lists the run that starts there, if any.
__global__ void __launch_bounds__(kFindWarps* kWarp, 1)
    find_runs(const DeviceTable* tables, int table_count, Entries entries, Keys sorted, Work work) {
  __shared__ int places[kFindWarps];
  if (work.state->dropped) return;  // malformed offsets may have left entries unwritten
  const int lane = lane_in_warp(), i = blockIdx.x * blockDim.x + threadIdx.x;
  const auto key_at = [&](int at) {
    return 0 <= at && at < entries.count ? sorted[at] : entries.no_key;
  };
  const uint64_t before = key_at(i - 1), key = key_at(i);
  const bool ends_later = key_at(i + kWarp - 1) != key_at(i + kWarp);
  uint32_t source = i < entries.count ? work.sources[i] : 0;
  if (entries.scaled && i < entries.count) {
    const ScaledSource scaled = entries.scaled[source];
    work.sources[i] = source = scaled.source;
    work.scales[i] = scaled.scale;
  }

  const bool starts = before != key && key != entries.no_key;
  const unsigned near = __ballot_sync(kWholeWarp, before != key) >> lane >> 1;
  const unsigned far = __ballot_sync(kWholeWarp, ends_later);
  const int length = near ? __ffs(near) : far ? kWarp - lane + __ffs(far) - 1 : 0;  // 0: unknown
  const int table =
      starts ? last_reached(table_count, [&](int t) { return tables[t].first_key <= key; }) : 0;
  const uint32_t row = uint32_t(key - tables[table].first_key);
  const bool is_short = starts && 0 < length && length <= kShortRun;

  const unsigned shorts = __ballot_sync(kWholeWarp, is_short);
  if (lane == 0) places[warp_in_block()] = __popc(shorts);
  __syncthreads();
  if (threadIdx.x == 0) {
    int total = 0;
    for (const int count : places) total += count;
    int place = total ? atomicAdd(&work.state->runs, total) : 0;
    for (int& start : places) {
      const int count = start;
      start = place;
      place += count;
    }
  }
  __syncthreads();
  if (is_short) {
    const int place = places[warp_in_block()] + __popc(shorts & first_lanes(lane));
    work.runs[place] = {row, uint32_t(table), uint32_t(length), i, source};
  }

  // The whole warp measures and slices each long run.
  for (unsigned left = __ballot_sync(kWholeWarp, starts && !is_short); left; left &= left - 1) {
    const int owner = __ffs(left) - 1;
    Slice slice{__shfl_sync(kWholeWarp, row, owner), __shfl_sync(kWholeWarp, table, owner),
                i - lane + owner, __shfl_sync(kWholeWarp, length, owner), 0};
    if (slice.length == 0) {
      const uint64_t its_key = sorted[slice.first];
      const auto has_ended = [&](int at) { return sorted[at] != its_key; };
      const int likely = lesser(slice.first + kWarp * kWarp, entries.count);
      int end = first_passed(slice.first, likely, has_ended);
      if (end == likely) end = first_passed(likely, entries.count, has_ended);
      slice.length = end - slice.first;
    }
    const int slices = ceil_div(slice.length, kSlice);
    int place = 0;
    if (lane == 0) place = atomicAdd(&work.state->slices, slices);
    if (lane == 0 && slices > 1) work.arrivals[slice.first / kSlice] = 0;
    place = __shfl_sync(kWholeWarp, place, 0);
    for (slice.number = lane; slice.number < slices; slice.number += kWarp) {
      work.slices[place + slice.number] = slice;
    }
  }
}

}  // namespace

void launch_collect(const Context& context, const BatchArgs& batch, const Entries& entries,
                    int first_entry, uint32_t first_source) {
  const Target target{entries, first_entry, first_source};
  const Pooling pooling = context.library.pooling;
  if (pooling == Pooling::kNone) {
    launch("list ids", collect_ids, grid_of_threads(batch.ids), context.stream, batch, target,
           batch.ids ? batch.value_count / batch.ids : 0);
  } else {
    launch("list ids", collect_bags, grid_of_warps(batch.shares), context.stream, batch, target,
           pooling);
  }
}

void launch_find_runs(cudaStream_t stream, const Descriptors& descriptors, const Entries& entries,
                      Keys sorted, const Work& work) {
  const int threads = kFindWarps * kWarp;
  launch("find runs", find_runs, {ceil_div(entries.count, threads), threads}, stream,
         descriptors.tables, descriptors.table_count, entries, sorted, work);
}

}  // namespace tbegen::cuda
