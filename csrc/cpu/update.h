// Runs one optimizer step.
#pragma once

#include "cpu/buffer.h"
#include "cpu/spans.h"

namespace tbegen::cpu {

// Grows with the number of ids in a step, not with the tables or the threads.
struct Workspace {
  Buffer<Entry> entries;
  Buffer<WeightedSource> weighted;
  Buffer<float> packed;
  Buffer<uint32_t> bucket_starts;
  Buffer<Entry> task_entries;
  Buffer<uint32_t> task_runs;
  Buffer<char> scalars;
};

// If it throws, nothing has been written.
void run_update(const Context&, const Step&, Workspace&);

}  // namespace tbegen::cpu
