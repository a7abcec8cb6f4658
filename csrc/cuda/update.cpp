#include "cuda/update.h"

#include "cuda/collect.h"
#include "cuda/sort.h"

namespace tbegen::cuda {
namespace {

// About what an H100 holds at once. Smaller batches get shorter tiles, to come near it.
constexpr int kEnoughWarps = 4096;
constexpr int kShortestTile = 4;
constexpr int64_t kMostStagingFloats = 16 << 20;

template <class T>
void append(std::vector<char>& bytes, const T& value) {
  static_assert(sizeof(T) % 8 == 0);
  const char* const begin = reinterpret_cast<const char*>(&value);
  bytes.insert(bytes.end(), begin, begin + sizeof(T));
}

}  // namespace

UpdateLaunch::UpdateLaunch(Context context, const Step& step, bool copy_gradient)
    : kernels_(context.kernels) {
  for (const Batch& batch : step.batches) args_.count += int(batch.ids);
  gather_gradients(context, step, copy_gradient);
  const std::vector<uint64_t> first_keys = describe_tables(context, step);
  allocate(context);

  context.sink.dropped = &state_->dropped;
  CollectTarget target{unsorted_keys_, unsorted_, 0, 0, args_.no_key};
  for (size_t b = 0; b < step.batches.size(); ++b) {
    target.grad_offset = grad_offsets_[b];
    launch_collect(context, step.batches[b], first_keys, target);
    target.first_entry += int(step.batches[b].ids);
  }

  BeginStepArgs begin{{}, step.clock, state_, context.allocate<char>(kernels_.scalar_bytes)};
  std::copy(step.hyperparameters.begin(), step.hyperparameters.end(), begin.hyperparameters);
  args_.scalars = begin.scalars;
  launch("begin a step", kernels_.begin_step, {1, 1}, context.stream, begin);
}

// Occurrences hold 32-bit offsets from one pointer, so several gradients are put side by side.
void UpdateLaunch::gather_gradients(const Context& context, const Step& step, bool copy_gradient) {
  int64_t total = 0;
  for (const Batch& batch : step.batches) {
    grad_offsets_.push_back(uint32_t(total));
    total += ceil_div<int64_t>(batch.value_count, 8) * 8;
  }
  if (total > UINT32_MAX) {
    refuse("one step's gradients hold ", total, " numbers, and CUDA serves at most ", UINT32_MAX,
           "; use a smaller batch");
  }
  if (step.batches.size() == 1 && !copy_gradient) {
    args_.grad = step.batches[0].values;
    return;
  }
  const size_t item = size_of(context.library.output_dtype);
  char* const joined = context.allocate<char>(total * item);
  for (size_t b = 0; b < step.batches.size(); ++b) {
    const Batch& batch = step.batches[b];
    if (batch.value_count == 0) continue;
    check(cudaMemcpyAsync(joined + grad_offsets_[b] * item, batch.values, batch.value_count * item,
                          cudaMemcpyDeviceToDevice, context.stream),
          "copy a gradient");
  }
  args_.grad = joined;
}

// Returns each table's first key. Frozen tables take no keys.
std::vector<uint64_t> UpdateLaunch::describe_tables(const Context& context, const Step& step) {
  const size_t count = context.tables.size();
  const bool pooled = context.library.pooling != Pooling::kNone;
  std::vector<uint32_t> element_bits(count);
  for (const Batch& batch : step.batches) {
    for (const Segment& segment : batch.segments) {
      element_bits[segment.table] |=
          pooled ? segment.value_offset | segment.value_stride : context.tables[segment.table].dim;
    }
  }

  std::vector<char> bytes;
  std::vector<uint64_t> first_keys;
  append(bytes, StepState{});
  for (size_t t = 0; t < count; ++t) {
    const Table& table = context.tables[t];
    const uint32_t address_bits =
        uintptr_t(args_.grad) | element_bits[t] * size_of(context.library.output_dtype);
    append(bytes, DeviceTable{table.weight, table.ids, args_.no_key, table.name_hash, table.width,
                              address_bits});
    first_keys.push_back(step.frozen[t] ? kFrozen : args_.no_key);
    if (!step.frozen[t]) args_.no_key += table.rows;
  }
  for (const Table& table : context.tables) {
    for (int s = 0; s < context.library.state_count; ++s) append(bytes, table.state[s]);
  }

  char* const uploaded = context.allocate<char>(bytes.size());
  upload(context.stream, uploaded, bytes.data(), bytes.size());
  args_.step = state_ = reinterpret_cast<StepState*>(uploaded);
  args_.tables = reinterpret_cast<const DeviceTable*>(state_ + 1);
  args_.table_count = int(count);
  args_.states = reinterpret_cast<void* const*>(args_.tables + count);
  return first_keys;
}

void UpdateLaunch::allocate(const Context& context) {
  const int count = args_.count;
  if (count == 0) return;
  const bool wide = args_.no_key > UINT32_MAX;
  for (Keys* keys : {&unsorted_keys_, &args_.keys}) {
    *keys = {context.allocate<uint32_t>(size_t(count) << wide), wide};
  }
  unsorted_ = context.allocate<Occurrence>(count);
  args_.occurrences = sorted_ = context.allocate<Occurrence>(count);
  check(sort(nullptr, sort_scratch_bytes_, context.stream), "size the sort");
  sort_scratch_ = context.allocate<char>(sort_scratch_bytes_);

  bool needs_staging = false;
  for (const Table& table : context.tables) {
    args_.row_stride = std::max(args_.row_stride, ceil_div(table.dim, 4) * 4);
    needs_staging |= !kernels_.widths[table.width].in_registers;
  }
  args_.partials = context.allocate<float>(size_t(ceil_div(count, kSlice)) * args_.row_stride);
  args_.tile = std::clamp(count / kEnoughWarps, kShortestTile, kWarp);
  update_blocks_ = ceil_div(count, args_.tile * kWarpsPerBlock);
  if (needs_staging) {
    const int64_t block_floats = kWarpsPerBlock * args_.row_stride;
    update_blocks_ = std::min(update_blocks_, kMostStagingFloats / block_floats);
    args_.staging = context.allocate<float>(update_blocks_ * block_floats);
  }
}

cudaError_t UpdateLaunch::sort(void* scratch, size_t& scratch_bytes, cudaStream_t stream) const {
  const auto sort_as = [&](auto key) {
    using Key = decltype(key);
    return sort_pairs(scratch, scratch_bytes, static_cast<const Key*>(unsorted_keys_.data),
                      static_cast<Key*>(args_.keys.data),
                      reinterpret_cast<const uint64_t*>(unsorted_),
                      reinterpret_cast<uint64_t*>(sorted_), args_.count,
                      std::max(1, bit_width(args_.no_key)), stream);
  };
  return args_.keys.wide ? sort_as(uint64_t{}) : sort_as(uint32_t{});
}

void UpdateLaunch::finish(cudaStream_t stream) const {
  if (args_.count == 0 || args_.no_key == 0) return;
  size_t scratch_bytes = sort_scratch_bytes_;
  check(sort(sort_scratch_, scratch_bytes, stream), "sort ids");
  if (args_.count > kSlice) {
    const Grid grid{ceil_div(args_.count, kSlice * kWarpsPerBlock)};
    launch("sum hot rows", kernels_.sum_slices, grid, stream, args_);
  }
  launch("update rows", kernels_.update_rows, {update_blocks_}, stream, args_);
}

}  // namespace tbegen::cuda
