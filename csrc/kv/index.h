// Which slot holds an id: a hash table whose buckets are cache lines.
//
// It is split into shards that grow one at a time, so a rehash pauses for, and needs spare memory
// for, one shard's entries only.
#pragma once

#include <cstdint>
#include <vector>

#include "kv/mapping.h"

namespace tbegen::kv {

using Slot = int32_t;
constexpr Slot kNoSlot = -1;
constexpr int64_t kMaxSlots = INT32_MAX;

// GCC takes a function that only prefetches for one with no effect, and drops the calls to it.
inline void prefetch_line(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

class Index {
 public:
  explicit Index(int shards);

  Slot find(int64_t id) const;
  // Returns the number of ids that have no slot.
  int64_t find(const int64_t* ids, int64_t count, Slot* slots) const;
  void prefetch(int64_t id) const;
  void insert(int64_t id, Slot slot);  // `id` must be absent
  void erase(int64_t id);              // `id` must be present
  int64_t bytes() const;
  int shards() const { return int(shards_.size()); }

 private:
  struct Bucket;
  struct Shard {
    Mapping memory;
    uint32_t buckets = 0;
    int64_t entries = 0;

    void allocate(uint32_t count);
    Bucket* home(uint64_t hash) const;
    Bucket* after(Bucket* bucket) const;
    void place(int64_t id, Slot slot);
    void grow();
  };

  const Bucket* home_of(int64_t id) const;
  size_t shard_of(uint64_t hash) const { return (hash >> 32) * shards_.size() >> 32; }

  std::vector<Shard> shards_;
};

}  // namespace tbegen::kv
