// The thread behind enable_async_update. It runs jobs in order, and never touches Python.
#pragma once

#include <cstdint>
#include <memory>

#include "cpu/float_mode.h"

namespace tbegen::cpu::worker {

struct Job {
  virtual ~Job() = default;
  virtual void run() noexcept = 0;
  const FloatMode float_mode;
};

// A job holds a copy of its batch, so this bounds memory.
constexpr uint64_t kMostPending = 4;

// Blocks while the queue is full. Returns a ticket, greater than 0.
uint64_t submit(std::unique_ptr<Job>);

// Returns once that job and all before it are done. Both functions destroy finished jobs on the
// calling thread, because freeing a tensor may need the GIL.
void wait_for(uint64_t ticket);

}  // namespace tbegen::cpu::worker
