#include "cuda/update.h"

namespace tbegen::cuda {
namespace {

constexpr int64_t kMostStagingFloats = 16 << 20;

}  // namespace

UpdateLaunch::UpdateLaunch(const Context& context, const std::vector<BatchArgs>& batches)
    : kernels_(context.kernels), plan_(context, batches) {
  const Descriptors& descriptors = context.descriptors;
  args_.tables = descriptors.tables;
  args_.states = descriptors.states;
  args_.row_stride = ceil_div(descriptors.widest, 4) * 4;
  args_.groups = descriptors.least_groups;

  blocks_ = std::min({grid_of_warps(ceil_div(plan_.count(), args_.groups)).blocks,
                      int64_t(context.capacity.update_blocks),
                      kMostStagingFloats / kWarpsPerBlock / args_.row_stride});
}

void UpdateLaunch::place(Carver& carver) {
  plan_.place(carver);
  args_.work = plan_.work();
  args_.scalars = scalars_ = carver.take<char>(kernels_.scalar_bytes);
  const size_t partials = plan_.count() > kSlice ? 2 * ceil_div(plan_.count(), kSlice) : 0;
  args_.partials = carver.take<float>(partials * args_.row_stride);
  args_.staging = carver.take<float>(blocks_ * kWarpsPerBlock * args_.row_stride);
}

void UpdateLaunch::begin(const Context& context, const Step& step, const uint8_t* frozen,
                         bool copy_gradient) {
  gather_gradients(context, step, copy_gradient);
  args_.frozen = frozen;
  int64_t offset_bits = 0;
  for (const Batch& batch : step.batches) {
    if (!batch.has_own_layout) continue;
    for (const Segment& segment : batch.segments) offset_bits |= segment.value_offset;
  }
  args_.grad_address_bits =
      uint32_t(uintptr_t(args_.grad) | offset_bits * size_of(context.library.output_dtype));

  BeginStepArgs begin{{}, step.clock, args_.work.state, scalars_};
  std::copy(step.hyperparameters.begin(), step.hyperparameters.end(), begin.hyperparameters);
  launch("begin a step", kernels_.begin_step, {1, 1}, context.stream, begin);
}

void UpdateLaunch::gather_gradients(const Context& context, const Step& step, bool copy_gradient) {
  int64_t total = 0;
  for (const Batch& batch : step.batches) total += gradient_room(batch.value_count);
  if (total > kMaxGradient) {
    refuse("one step's gradients hold ", total, " numbers, and CUDA serves at most ", kMaxGradient,
           "; use a smaller batch");
  }
  if (step.batches.size() == 1 && !copy_gradient) {
    args_.grad = step.batches[0].values;
    return;
  }
  const size_t item = size_of(context.library.output_dtype);
  char* to = static_cast<char*>(context.allocate(total * item));
  args_.grad = to;
  for (const Batch& batch : step.batches) {
    if (batch.value_count == 0) continue;
    check(cudaMemcpyAsync(to, batch.values, batch.value_count * item, cudaMemcpyDeviceToDevice,
                          context.stream),
          "copy a gradient");
    to += gradient_room(batch.value_count) * item;
  }
}

void UpdateLaunch::finish(cudaStream_t stream) const {
  if (blocks_) launch("update rows", kernels_.update_rows, {blocks_}, stream, args_);
}

}  // namespace tbegen::cuda
