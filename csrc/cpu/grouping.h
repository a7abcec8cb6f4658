// Brings each row's entries together, keeping their order.
#pragma once

#include <cstddef>

#include "cpu/kernels.h"

namespace tbegen::cpu {

constexpr int kMaxBucketBits = 8;

// Rows are spread over buckets by a hash, because real ids cluster. Neighbours stay together, so
// that two threads do not write one cache line of per-row state.
inline uint32_t bucket_of(uint32_t row, int bucket_bits) {
  return uint64_t((row >> 5) * 0x9E3779B9u) >> (32 - bucket_bits);
}

// Copies `entries` to `out` bucket by bucket. `starts` gets each bucket's start, and the end.
void partition(const Entry* entries, uint32_t count, int bucket_bits, Entry* out, uint32_t* starts);

struct EntryRange {
  const Entry* begin;
  const Entry* end;
};

// One thread's memory. Each array has room for the entries, the lookahead and one more.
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
