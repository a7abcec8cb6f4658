#include "cuda/batch.cuh"
#include "cuda/plan.h"

namespace tbegen::cuda {
namespace {

// One launch lists this many batches, a layer of its grid for each. A step of one has its own
// kernels, whose arguments are small and at fixed places.
constexpr int kMostLayers = 20;

template <int Count>
struct Layers {
  Collected at[Count];

  TBEGEN_INLINE const Collected& mine() const { return at[Count == 1 ? 0 : blockIdx.y]; }
};

TBEGEN_INLINE void record(const Collected& target, const Entries& entries, int table, int position,
                          int64_t id, int64_t value_offset, float share) {
  const BatchArgs& args = target.batch;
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
template <int Count>
__global__ void __launch_bounds__(kBlock, 1)
    collect_bags(const __grid_constant__ Layers<Count> layers, Entries entries, Pooling pooling) {
  const BatchArgs& args = layers.mine().batch;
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
      record(layers.mine(), entries, bags.table, position, id,
             bags.value_offset + bag * bags.value_stride,
             pooling == Pooling::kMax ? bit_cast<float>(position) : share);
    }
  });
  check_offsets(args);
}

template <int Count>
__global__ void __launch_bounds__(kBlock, 1)
    collect_ids(const __grid_constant__ Layers<Count> layers, Entries entries) {
  const BatchArgs& args = layers.mine().batch;
  if (const int64_t position = thread_in_grid(); position < args.ids) {
    const int64_t id = args.indices[position];
    record(layers.mine(), entries, table_at(args, int(position)), int(position), id,
           position * args.unpooled_dim, 1.f);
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

template <int Count>
void collect_in_layers(const Context& context, const std::vector<Collected>& batches,
                       const Entries& entries) {
  const Pooling pooling = context.library.pooling;
  for (size_t first = 0; first < batches.size(); first += Count) {
    Layers<Count> layers{};
    Grid grid{0, kBlock, int(std::min<size_t>(Count, batches.size() - first))};
    for (int layer = 0; layer < grid.layers; ++layer) {
      const BatchArgs& batch = (layers.at[layer] = batches[first + layer]).batch;
      const Grid own =
          pooling == Pooling::kNone ? grid_of_threads(batch.ids) : grid_of_warps(batch.shares);
      grid.blocks = std::max(grid.blocks, own.blocks);
    }
    if (pooling == Pooling::kNone) {
      launch("list ids", collect_ids<Count>, grid, context.stream, layers, entries);
    } else {
      launch("list ids", collect_bags<Count>, grid, context.stream, layers, entries, pooling);
    }
  }
}

}  // namespace

void launch_collect(const Context& context, const std::vector<Collected>& batches,
                    const Entries& entries) {
  batches.size() == 1 ? collect_in_layers<1>(context, batches, entries)
                      : collect_in_layers<kMostLayers>(context, batches, entries);
}

void launch_find_runs(cudaStream_t stream, const Descriptors& descriptors, const Entries& entries,
                      Keys sorted, const Work& work) {
  const int threads = kFindWarps * kWarp;
  launch("find runs", find_runs, {ceil_div(entries.count, threads), threads}, stream,
         descriptors.tables, descriptors.table_count, entries, sorted, work);
}

}  // namespace tbegen::cuda
