#include "cuda/describe.h"

namespace tbegen::cuda {
namespace {

// Smaller batches get smaller shares, so that each multiprocessor still has this many warps.
constexpr int kEnoughWarps = 32;

template <class T>
size_t append(std::vector<char>& bytes, const std::vector<T>& values) {
  static_assert(sizeof(T) % 8 == 0);
  const size_t start = bytes.size();
  const char* const begin = reinterpret_cast<const char*>(values.data());
  bytes.insert(bytes.end(), begin, begin + values.size() * sizeof(T));
  return start;
}

// A whole number of bags for each lane group.
int bags_for_warp(const Context& context, const Batch& batch) {
  const int64_t groups = context.descriptors.least_groups;
  const int64_t most = context.kernels.ids_for_warp * batch.bags / (batch.ids + batch.bags + 1);
  const int64_t spread =
      ceil_div<int64_t>(batch.bags, context.capacity.multiprocessors * kEnoughWarps);
  return int(std::max<int64_t>(ceil_div(std::min(most, spread), groups), 1) * groups);
}

// `own_segments` is on the device, and is used only if the batch has its own layout.
BatchArgs describe(const Context& context, const Batch& batch, const Segment* own_segments) {
  const int bags = bags_for_warp(context, batch);
  const int64_t size = batch.segments[0].bags;
  const auto differs = [&](const Segment& segment) { return segment.bags != size; };
  const bool is_uneven =
      batch.has_own_layout && std::any_of(batch.segments.begin(), batch.segments.end(), differs);
  return {batch.indices,
          batch.offsets,
          batch.sample_weights,
          batch.values,
          batch.winners,
          batch.ids ? batch.value_count / batch.ids : 0,
          int(batch.ids),
          int(batch.bags),
          context.descriptors.tables,
          batch.has_own_layout ? own_segments : context.descriptors.segments,
          int(batch.segments.size()),
          is_uneven ? 0 : int(size),
          bags,
          ceil_div(int(batch.bags), bags),
          context.sink,
          context.library.skip_bad_ids};
}

const Segment* upload_segments(const Context& context, const std::vector<Segment>& segments) {
  const size_t bytes = segments.size() * sizeof(Segment);
  void* const memory = context.allocate(bytes);
  upload(context.stream, memory, segments.data(), bytes);
  return static_cast<const Segment*>(memory);
}

}  // namespace

Descriptors describe_tables(const Context& context, const std::vector<Table>& tables,
                            const std::vector<int>& feature_tables) {
  if (tables.size() > kMaxTables) refuse("CUDA serves at most ", kMaxTables, " tables in a module");
  Descriptors made{nullptr, nullptr, nullptr, int(tables.size()), 0, 0, 0, kWarp};
  std::vector<DeviceTable> described;
  std::vector<void*> states;
  for (const Table& table : tables) {
    described.push_back({table.weight, table.rows, table.padding, table.width, 0, made.keys,
                         table.name_hash, table.ids, table.encoding, table.clock});
    states.insert(states.end(), table.state, table.state + context.library.state_count);
    const WidthInfo& width = context.kernels.widths[table.width];
    made.keys += table.rows;
    made.widest = std::max(made.widest, table.dim);
    made.most_tiles = std::max(made.most_tiles, width.tiles);
    made.least_groups = std::min(made.least_groups, kWarp / width.lanes);
  }

  std::vector<Segment> segments;
  int64_t columns = 0;
  for (const int table : feature_tables) {
    segments.push_back({table, int64_t(segments.size()), 1, columns, 0});
    columns += tables[table].dim;
  }
  for (Segment& segment : segments) {
    segment.value_stride = columns;
    described[segment.table].value_bits |= uint32_t(segment.value_offset | columns);
  }

  std::vector<char> bytes;
  append(bytes, described);
  const size_t states_at = append(bytes, states), segments_at = append(bytes, segments);
  char* const memory = static_cast<char*>(context.allocate(bytes.size()));
  upload(context.stream, memory, bytes.data(), bytes.size());
  made.tables = reinterpret_cast<const DeviceTable*>(memory);
  made.states = reinterpret_cast<void* const*>(memory + states_at);
  made.segments = reinterpret_cast<const Segment*>(memory + segments_at);
  return made;
}

BatchArgs describe_batch(const Context& context, const Batch& batch) {
  return describe(context, batch,
                  batch.has_own_layout ? upload_segments(context, batch.segments) : nullptr);
}

std::vector<BatchArgs> describe_batches(const Context& context, const std::vector<Batch>& batches) {
  std::vector<Segment> own;
  for (const Batch& batch : batches) {
    if (batch.has_own_layout) own.insert(own.end(), batch.segments.begin(), batch.segments.end());
  }
  const Segment* next = own.empty() ? nullptr : upload_segments(context, own);
  std::vector<BatchArgs> described;
  for (const Batch& batch : batches) {
    described.push_back(describe(context, batch, next));
    if (batch.has_own_layout) next += batch.segments.size();
  }
  return described;
}

}  // namespace tbegen::cuda
