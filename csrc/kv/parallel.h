// Loops on the pool of cpu/threads.h whose bodies may throw.
#pragma once

#include <exception>
#include <mutex>

#include "cpu/threads.h"

namespace tbegen::kv {

// Calls f(begin, end) on pieces of [0, count), each at most `grain` long.
template <class F>
void each_piece(int threads, int64_t count, int64_t grain, F&& f) {
  std::mutex mutex;
  std::exception_ptr failure;
  cpu::each_task(threads, (count + grain - 1) / grain, [&](size_t task, int) {
    try {
      f(int64_t(task) * grain, std::min(count, int64_t(task + 1) * grain));
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tbegen::kv
