#include "cuda/lookup.h"

namespace tbegen::cuda {

void launch_forward(const Context& context, const Batch& batch, int64_t* skipped) {
  const int bags_per_group = batch.ids <= batch.bags ? kShortBags : 1;
  const auto threads_for = [&](const Segment& segment, const Table& table) {
    const WidthInfo& width = context.kernels.widths[table.width];
    return ceil_div<int64_t>(segment.bags, bags_per_group) * width.tiles * width.lanes;
  };
  each_launch(context, batch, threads_for, [&](const BatchArgs& args, Grid grid) {
    launch("look rows up", context.kernels.forward, grid, context.stream, args, bags_per_group,
           reinterpret_cast<unsigned long long*>(skipped));
  });
}

void launch_sample_weight_gradient(const Context& context, const Batch& batch, float* result) {
  if (batch.ids == 0) return;
  check(cudaMemsetAsync(result, 0, batch.ids * sizeof(float), context.stream), "clear a gradient");
  const auto threads_for = [&](const Segment& segment, const Table& table) {
    return segment.bags * context.kernels.widths[table.width].lanes;
  };
  each_launch(context, batch, threads_for, [&](const BatchArgs& args, Grid grid) {
    launch("differentiate per_sample_weights", context.kernels.sample_weight_gradient, grid,
           context.stream, args, result);
  });
}

}  // namespace tbegen::cuda
