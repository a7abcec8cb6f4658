// Rows that have too many of a step's ids for one thread. Each gets a bucket of its own, which
// needs no sort, and whose slices threads can share. Which rows are found changes no result.
#pragma once

#include <vector>

#include "cpu/bucketing.h"
#include "cpu/uses.h"

namespace tbegen::cpu {

class HotRows {
 public:
  static constexpr uint32_t kMost = 256;

  // Finds, from a sample, the rows that would give a bucket many more than `share` ids.
  void find(const TableUses&, Bucketing, int64_t share);

  uint32_t count() const { return count_; }

  // `first` plus the row's number among the hot ones, or else `other`.
  TBEGEN_INLINE uint32_t number(uint32_t row, uint32_t first, uint32_t other) const {
    const Slot slot = slots_[slot_of(row)];
    const uint32_t is_hot = -uint32_t(slot.row == row);  // a branch would be unpredictable
    return other ^ ((other ^ (first + slot.number)) & is_hot);
  }

 private:
  struct Slot {
    uint32_t row, number;
  };
  static constexpr int kSlotBits = 10;

  static TBEGEN_INLINE uint32_t slot_of(uint32_t row) {
    return row * 0x9E3779B9u >> (32 - kSlotBits);
  }

  std::vector<Slot> slots_;
  uint32_t count_ = 0;
};

// Adds `slices` sums of `dim` floats to the first of them, in order.
void join_slices(float* sums, int64_t slices, int dim);

}  // namespace tbegen::cpu
