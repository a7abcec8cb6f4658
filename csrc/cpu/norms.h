// The norms of tables' gradients.
#pragma once

#include "cpu/phases.h"

namespace tbegen::cpu {

// `result` has a place for each table. Only the step's batches are read.
void run_norms(const Context&, const Step&, Workspace&, double order, float* result);

}  // namespace tbegen::cpu
