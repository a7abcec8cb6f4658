// Counts ids that have no row yet, in bounded memory. A full set forgets its least recent id, so a
// count may be too low and is never too high.
#pragma once

#include <algorithm>
#include <vector>

#include "common/rounding.h"
#include "kv/mapping.h"

namespace tbegen::kv {

class Sightings {
 public:
  struct Entry {
    int64_t id;
    int64_t count;  // 0 if the entry is free
  };

  explicit Sightings(int64_t capacity) : sets_(ceil_div(capacity, kWays)) {
    memory_.grow(sets_ * kWays * sizeof(Entry));
  }

  // Returns the new count.
  int64_t add(int64_t id, int64_t count) {
    Entry* const set = set_of(id);
    Entry* const found = find(set, id);
    if (found->count && found->id == id) count += found->count;
    std::move_backward(set, found, found + 1);
    *set = {id, count};
    return count;
  }

  // `id` must be the one that was added last.
  void forget_latest(int64_t id) {
    Entry* const set = set_of(id);
    *std::move(set + 1, set + kWays, set) = {};
  }

  // Adding these in turn to an empty counter of the same capacity makes a copy of this one.
  std::vector<Entry> entries() const {
    std::vector<Entry> result;
    for (int64_t i = sets_ * kWays; i-- > 0;) {
      if (data()[i].count) result.push_back(data()[i]);
    }
    return result;
  }

  void clear() { memory_.discard_from(0); }
  int64_t bytes() const { return memory_.size(); }

 private:
  static constexpr int64_t kWays = 8;

  Entry* data() const { return reinterpret_cast<Entry*>(memory_.data()); }
  Entry* set_of(int64_t id) const { return data() + rounding::mix(uint64_t(id)) % sets_ * kWays; }

  // The entry of `id`, or else the one that it replaces.
  static Entry* find(Entry* set, int64_t id) {
    return std::find_if(set, set + kWays - 1, [=](Entry e) { return !e.count || e.id == id; });
  }

  int64_t sets_;
  Mapping memory_;
};

}  // namespace tbegen::kv
