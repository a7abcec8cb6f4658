// Runs one optimizer step.
#pragma once

#include "cpu/buffer.h"
#include "cpu/table_work.h"

namespace tbegen::cpu {

// Grows with the number of ids in a step, not with the tables' sizes or the threads.
struct Workspace {
  std::vector<Use> uses;
  std::vector<TableWork> work;
  Buffer<Entry> entries;
  Buffer<WeightedSource> weighted;
  Buffer<float> packed;
  Buffer<float> slice_sums;
  Buffer<Entry> rooms;
  Buffer<char> scalars;
};

// If it throws, nothing has been written.
void run_update(const Context&, const Step&, Workspace&);

}  // namespace tbegen::cpu
