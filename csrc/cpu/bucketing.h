// Splits a table with many ids between tasks.
#pragma once

#include <algorithm>

#include "common/types.h"

namespace tbegen::cpu {

constexpr int kMaxBucketBits = 8;

// How a table's rows are spread over buckets. A row's high bits are mixed with a hash of its low
// ones, because real ids cluster. Within a bucket the low bits then tell rows apart, so only they
// need sorting.
class Bucketing {
 public:
  Bucketing() = default;
  Bucketing(uint32_t rows, int bucket_bits)
      : bucket_bits_(bucket_bits), low_bits_(bit_width(rows - 1)) {
    low_bits_ = std::max(low_bits_ - bucket_bits, std::min(low_bits_, kNeighbourBits));
  }

  uint32_t buckets() const { return 1u << bucket_bits_; }
  int low_bits() const { return low_bits_; }

  // Needs two buckets or more.
  TBEGEN_INLINE uint32_t operator()(uint32_t row) const {
    const uint32_t high = row >> low_bits_, low = row - (high << low_bits_);
    return high ^ (low >> kNeighbourBits) * 0x9E3779B9u >> (32 - bucket_bits_);
  }

 private:
  // Neighbours stay together, so that two threads do not write one cache line of per-row state.
  static constexpr int kNeighbourBits = 4;

  int bucket_bits_ = 0;
  int low_bits_ = 0;
};

}  // namespace tbegen::cpu
