#include "cuda/lookup.h"

namespace tbegen::cuda {
namespace {

// With mixed widths, the warps for tiles that a narrow table lacks find nothing to do.
constexpr int kMostParts = 8;

}  // namespace

void launch_forward(const Context& context, const BatchArgs& batch, int64_t* skipped) {
  const int parts = std::min(context.descriptors.most_tiles, kMostParts);
  const Grid grid = context.library.pooling == Pooling::kNone
                        ? grid_of_threads(batch.ids)
                        : Grid{grid_of_warps(batch.shares).blocks * parts};
  launch("look rows up", context.kernels.forward, grid, context.stream, batch, parts,
         reinterpret_cast<unsigned long long*>(skipped));
}

void launch_sample_weight_gradient(const Context& context, const BatchArgs& batch, float* result) {
  if (batch.ids == 0) return;
  check(cudaMemsetAsync(result, 0, batch.ids * sizeof(float), context.stream), "clear a gradient");
  launch("differentiate per_sample_weights", context.kernels.sample_weight_gradient,
         grid_of_warps(batch.shares), context.stream, batch, result);
}

}  // namespace tbegen::cuda
