// Runs the lookup kernels over a batch.
#pragma once

#include "cpu/spans.h"

namespace tbegen::cpu {

// Fills `batch.values`, and returns how many ids were skipped.
int64_t run_forward(const Context&, const Batch&);

// `batch.values` is the output's gradient; `result` has a place for each id.
void run_sample_weight_gradient(const Context&, const Batch&, float* result);

}  // namespace tbegen::cpu
