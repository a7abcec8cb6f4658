#include "cpu/worker.h"

#include <pthread.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace tbegen::cpu::worker {
namespace {

struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::unique_ptr<Job>> waiting;
  std::vector<std::unique_ptr<Job>> finished;
  uint64_t submitted = 0;
  uint64_t done = 0;
  bool has_thread = false;
};

Queue& queue();

std::unique_lock<std::mutex> drain() {
  Queue& q = queue();
  std::unique_lock lock(q.mutex);
  q.changed.wait(lock, [&] { return q.done == q.submitted; });
  return lock;
}

// A fork waits for the queue to empty, so the child inherits no half-made update.
void before_fork() { drain().release(); }

void after_fork_in_parent() { queue().mutex.unlock(); }

void after_fork_in_child() {
  Queue& q = queue();
  new (&q.changed) std::condition_variable;  // the old one counts a waiter that is gone
  q.has_thread = false;
  q.mutex.unlock();
}

// Never destroyed, because the thread sleeps on it until the process ends.
Queue& queue() {
  static Queue* const instance = [] {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    std::atexit([] { drain(); });
    return new Queue;
  }();
  return *instance;
}

[[noreturn]] void serve(Queue& q) {
  std::unique_lock lock(q.mutex);
  for (;;) {
    q.changed.wait(lock, [&] { return !q.waiting.empty(); });
    Job& job = *q.waiting.front();
    lock.unlock();
    job.float_mode.run([&] { job.run(); });
    lock.lock();
    q.finished.push_back(std::move(q.waiting.front()));
    q.waiting.pop_front();
    ++q.done;
    q.changed.notify_all();
  }
}

}  // namespace

uint64_t submit(std::unique_ptr<Job> job) {
  Queue& q = queue();
  std::vector<std::unique_ptr<Job>> finished;  // destroyed after the lock is released
  std::unique_lock lock(q.mutex);
  if (!q.has_thread) {
    std::thread(serve, std::ref(q)).detach();
    q.has_thread = true;
  }
  q.changed.wait(lock, [&] { return q.submitted - q.done < kMostPending; });
  q.waiting.push_back(std::move(job));
  finished.swap(q.finished);
  q.changed.notify_all();
  return ++q.submitted;
}

void wait_for(uint64_t ticket) {
  Queue& q = queue();
  std::vector<std::unique_ptr<Job>> finished;
  std::unique_lock lock(q.mutex);
  q.changed.wait(lock, [&] { return q.done >= ticket; });
  finished.swap(q.finished);
}

}  // namespace tbegen::cpu::worker
