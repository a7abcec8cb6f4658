// Runs one optimizer step.
#pragma once

#include "cpu/phases.h"

namespace tbegen::cpu {

// If it throws, nothing has been written, unless the error is that of kRefuseNonFinite.
void run_update(const Context&, const Step&, Workspace&);

}  // namespace tbegen::cpu
