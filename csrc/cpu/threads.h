// Sharing tasks out. The pool behind it is torch's, in torch/cpu_threads.cpp.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace tbegen::cpu {

int available_threads();

// Calls body(context, 0), ..., body(context, threads - 1), at the same time if it can.
void run_on_threads(int threads, void (*body)(void* context, int thread), void* context);

template <class F>
void each_thread(int threads, F&& f) {
  if (threads <= 1) return f(0);
  run_on_threads(
      threads, [](void* context, int thread) { (*static_cast<decltype(&f)>(context))(thread); },
      &f);
}

// Calls f(task, thread) for each task, starting them in order. `f` must not throw.
template <class F>
void each_task(int threads, size_t tasks, F&& f) {
  std::atomic<size_t> next{0};
  each_thread(int(std::min<size_t>(threads, tasks)), [&](int thread) {
    for (size_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      f(task, thread);
    }
  });
}

// The same for tasks whose neighbours use the same memory. Each thread starts on a stretch of its
// own, and then helps with the others.
template <class F>
void each_task_in_stretches(int threads, size_t tasks, F&& f) {
  struct alignas(128) Stretch {
    std::atomic<size_t> taken{0};
  };
  threads = int(std::min<size_t>(threads, tasks));
  if (threads <= 1) return each_task(1, tasks, f);
  std::vector<Stretch> stretches(threads);
  each_thread(threads, [&](int thread) {
    for (int visit = 0; visit < threads; ++visit) {
      const int owner = (thread + visit) % threads;
      const size_t begin = tasks * owner / threads, end = tasks * (owner + 1) / threads;
      std::atomic<size_t>& taken = stretches[owner].taken;
      // Looking first spares a finished stretch a write from every thread.
      while (begin + taken.load(std::memory_order_relaxed) < end) {
        const size_t task = begin + taken.fetch_add(1, std::memory_order_relaxed);
        if (task < end) f(task, thread);
      }
    }
  });
}

}  // namespace tbegen::cpu
