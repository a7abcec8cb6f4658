// Sharing tasks out. The pool behind it is torch's, in torch/cpu_threads.cpp.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace tbegen::cpu {

int available_threads();

// Calls body(context, 0), ..., body(context, threads - 1), at the same time if it can.
void run_on_threads(int threads, void (*body)(void* context, int thread), void* context);

// Calls f(task, thread) for each task, in order of need. `f` must not throw.
template <class F>
void each_task(int threads, size_t tasks, F&& f) {
  std::atomic<size_t> next{0};
  auto work = [&](int thread) {
    for (size_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      f(task, thread);
    }
  };
  threads = int(std::min<size_t>(threads, tasks));
  if (threads <= 1) return work(0);
  run_on_threads(
      threads, [](void* context, int thread) { (*static_cast<decltype(work)*>(context))(thread); },
      &work);
}

}  // namespace tbegen::cpu
