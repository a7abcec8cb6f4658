#include "kv/write_queue.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

namespace tbegen::kv {
namespace {

constexpr size_t kMostBatches = 256;  // a read searches each of its table's

Records sorted(const Records& records) {
  std::vector<size_t> order(records.ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return records.ids[a] < records.ids[b]; });
  Records result{records.table, records.record_bytes, {}, {}};
  result.bytes.reserve(records.bytes.size());
  for (size_t i : order) {
    result.ids.push_back(records.ids[i]);
    result.bytes.insert(result.bytes.end(), records.at(i), records.at(i + 1));
  }
  return result;
}

}  // namespace

WriteQueue::WriteQueue(Backing& backing, size_t most_bytes, bool in_background)
    : backing_(backing), most_bytes_(most_bytes) {
  if (!in_background) return;
  writer_ = std::thread([this] {
    std::unique_lock lock(mutex_);
    do {
      changed_.wait(lock, [&] { return stopping_ || (!pending_.empty() && !failure_); });
      write_all(lock);
    } while (!stopping_);
  });
}

WriteQueue::~WriteQueue() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  lock.unlock();
  if (writer_.joinable()) writer_.join();
}

void WriteQueue::write_all(std::unique_lock<std::mutex>& lock) {
  for (;;) {
    changed_.wait(lock, [&] { return !writing_; });
    if (pending_.empty() || failure_) return;
    const Batch batch = pending_.front();
    writing_ = true;
    lock.unlock();
    std::exception_ptr failure;
    try {
      backing_.write(*batch);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    writing_ = reported_ = false;
    failure_ = failure;
    if (!failure) {
      pending_.pop_front();
      depth_.rows -= batch->ids.size();
      depth_.bytes -= batch->size_in_bytes();
    }
    changed_.notify_all();
  }
}

void WriteQueue::push(const Records& records) {
  if (records.ids.empty()) return;
  const Batch batch = std::make_shared<Records>(sorted(records));
  const size_t bytes = batch->size_in_bytes();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return failure_ || pending_.empty() ||
           (depth_.bytes + bytes <= most_bytes_ && pending_.size() < kMostBatches);
  });
  pending_.push_back(batch);
  depth_.rows += batch->ids.size();
  depth_.bytes += bytes;
  writer_.joinable() ? changed_.notify_all() : write_all(lock);
}

void WriteQueue::check() {
  std::unique_lock lock(mutex_);
  if (!failure_) return;
  lock.unlock();
  drain();
}

void WriteQueue::drain() {
  std::unique_lock lock(mutex_);
  if (reported_) failure_ = nullptr;
  write_all(lock);
  reported_ = bool(failure_);
  if (failure_) std::rethrow_exception(failure_);
}

void WriteQueue::discard() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !writing_; });
  pending_.clear();
  depth_ = {};
  failure_ = nullptr;
  changed_.notify_all();
}

// Callers take this before they read the backing, so a batch that it lacks has arrived there.
std::vector<WriteQueue::Batch> WriteQueue::pending_for(int table) const {
  const std::lock_guard lock(mutex_);
  std::vector<Batch> latest_first;
  std::copy_if(pending_.rbegin(), pending_.rend(), std::back_inserter(latest_first),
               [=](const Batch& batch) { return batch->table == table; });
  return latest_first;
}

void WriteQueue::read(const Read& read) const {
  std::vector<size_t> deleted;
  for (const Batch& batch : pending_for(read.table)) {
    auto place = batch->ids.begin();
    for (size_t i = 0; i < read.count; ++i) {
      if (read.found[i]) continue;
      place = std::lower_bound(place, batch->ids.end(), read.ids[i]);
      if (place == batch->ids.end()) break;
      if (*place != read.ids[i]) continue;
      read.found[i] = true;
      if (batch->record_bytes == 0) {
        deleted.push_back(i);
      } else {
        std::memcpy(read.records + i * read.record_bytes, batch->at(place - batch->ids.begin()),
                    read.record_bytes);
      }
    }
  }
  backing_.read(read);
  for (size_t i : deleted) read.found[i] = false;
}

std::optional<int64_t> WriteQueue::scan(int64_t from, size_t count, Records& page) const {
  const std::vector<Batch> pending = pending_for(page.table);
  backing_.scan(from, count, page);
  const int64_t last = page.ids.size() < count ? INT64_MAX : page.ids.back();
  if (!pending.empty()) {
    std::map<int64_t, const char*> latest;  // null if deleted
    for (const Batch& batch : pending) {
      size_t i = std::lower_bound(batch->ids.begin(), batch->ids.end(), from) - batch->ids.begin();
      for (; i < batch->ids.size() && batch->ids[i] <= last; ++i) {
        latest.emplace(batch->ids[i], batch->record_bytes ? batch->at(i) : nullptr);
      }
    }
    for (size_t i = 0; i < page.ids.size(); ++i) latest.emplace(page.ids[i], page.at(i));
    Records merged{page.table, page.record_bytes, {}, {}};
    for (const auto& [id, record] : latest) {
      if (record) std::memcpy(merged.add(id), record, page.record_bytes);
    }
    page = std::move(merged);
  }
  return last == INT64_MAX ? std::nullopt : std::optional(last + 1);
}

WriteQueue::Depth WriteQueue::depth() const {
  const std::lock_guard lock(mutex_);
  return depth_;
}

}  // namespace tbegen::kv
