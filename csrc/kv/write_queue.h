// Writes on their way to a backing. Reads look through the queue, so they see every earlier write
// and wait for none. A write that fails stays queued, and readable, until a retry succeeds.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "kv/backing.h"

namespace tbegen::kv {

class WriteQueue {
 public:
  struct Depth {
    int64_t rows = 0;
    int64_t bytes = 0;
  };

  WriteQueue(Backing& backing, size_t most_bytes, bool in_background);
  ~WriteQueue();  // drains, unless a write has failed

  // The size at which callers push what they have gathered.
  size_t batch_bytes() const { return most_bytes_ / 4; }
  // Waits for room. A failure is kept for `check`, and until then nothing waits.
  void push(const Records& records);
  // Throws a failure that is new. After that, each call drains, which retries the write.
  void check();
  void drain();
  // Forgets the queued writes and their failure.
  void discard();

  void read(const Read& read) const;
  // Fills `page` with records from the id `from` on. Returns the `from` of the next page.
  std::optional<int64_t> scan(int64_t from, size_t count, Records& page) const;
  Depth depth() const;

 private:
  using Batch = std::shared_ptr<const Records>;  // sorted by id

  void write_all(std::unique_lock<std::mutex>& lock);
  std::vector<Batch> pending_for(int table) const;

  Backing& backing_;
  const size_t most_bytes_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> pending_;
  Depth depth_;
  std::exception_ptr failure_;
  bool reported_ = false;
  bool writing_ = false;
  bool stopping_ = false;
  std::thread writer_;
};

}  // namespace tbegen::kv
