// Brings each row's entries together, keeping their order.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu/kernels.h"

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

// Copies `entries` to `out` bucket by bucket. `starts` gets each bucket's start, and the end.
void partition(const Entry* entries, uint32_t count, Bucketing, Entry* out, uint32_t* starts);

struct EntryRange {
  const Entry* begin;
  const Entry* end;
};

// One task's memory. Each array has room for the entries, the lookahead and one more.
struct SortSpace {
  Entry* entries[2];
  uint32_t* run_starts;
};

struct Runs {
  const Entry* entries;
  int64_t count;
};

// Sorts the ranges' `count` entries, at least one, by their rows' low `row_bits` bits. Fills
// `space.run_starts`, and pads both results for the lookahead.
Runs sort_into_runs(const EntryRange* ranges, size_t range_count, uint32_t count, int row_bits,
                    SortSpace space);

}  // namespace tbegen::cpu
