// Sharing tasks out. The pool behind it is torch's, in torch/cpu_threads.cpp.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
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

// Cuts tasks into a stretch for each thread, of about equal cost. Returns the stretches' ends.
template <class Cost>
std::vector<size_t> stretch_ends(int threads, size_t tasks, Cost&& cost_of) {
  threads = int(std::clamp<size_t>(tasks, 1, threads));
  std::vector<size_t> ends(threads, tasks);
  if (threads == 1) return ends;
  int64_t total = 0, reached = 0;
  for (size_t task = 0; task < tasks; ++task) total += cost_of(task);
  size_t task = 0;
  for (int thread = 0; thread + 1 < threads; ++thread) {
    const int64_t goal = total / threads * (thread + 1);
    while (task < tasks && reached + cost_of(task) / 2 < goal) reached += cost_of(task++);
    ends[thread] = task;
  }
  return ends;
}

// Like each_task, for tasks whose neighbours use the same memory. Each thread starts on its own
// stretch, and then helps with the others.
template <class F>
void each_task_in_stretches(const std::vector<size_t>& ends, F&& f) {
  struct alignas(128) Stretch {
    std::atomic<size_t> taken{0};
  };
  const int threads = int(ends.size());
  if (threads == 1) return each_task(1, ends[0], f);
  std::vector<Stretch> stretches(threads);
  each_thread(threads, [&](int thread) {
    for (int visit = 0; visit < threads; ++visit) {
      const int owner = (thread + visit) % threads;
      const size_t begin = owner ? ends[owner - 1] : 0, end = ends[owner];
      std::atomic<size_t>& taken = stretches[owner].taken;
      // Looking first spares a finished stretch a write from every thread.
      while (begin + taken.load(std::memory_order_relaxed) < end) {
        const size_t task = begin + taken.fetch_add(1, std::memory_order_relaxed);
        if (task < end) f(task, thread);
      }
    }
  });
}

// Tells the last of some tasks that it is, and shows it what the others wrote.
class Countdown {
 public:
  void start(size_t tasks) { left_ = tasks; }
  bool is_last() { return __atomic_sub_fetch(&left_, 1, __ATOMIC_ACQ_REL) == 0; }

 private:
  size_t left_ = 0;  // not std::atomic, so that its owner can move between steps
};

// Carries an exception out of tasks, which must not throw.
class Failure {
 public:
  template <class F>
  void catching(F&& f) {
    try {
      f();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::mutex mutex_;
  std::exception_ptr error_;
};

}  // namespace tbegen::cpu
