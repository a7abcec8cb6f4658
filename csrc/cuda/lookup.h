// Launches the lookup kernels over a batch.
#pragma once

#include "cuda/launch.h"

namespace tbegen::cuda {

void launch_forward(const Context&, const BatchArgs&, int64_t* skipped);

// `batch.values` is the output's gradient; `result` has a place for each id.
void launch_sample_weight_gradient(const Context&, const BatchArgs&, float* result);

}  // namespace tbegen::cuda
