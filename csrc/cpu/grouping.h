// Brings each row's entries together, keeping their order.
#pragma once

#include <cstddef>

#include "cpu/hot_rows.h"

namespace tbegen::cpu {

struct EntryRange {
  const Entry* begin;
  const Entry* end;
};

// Copies `entries` to `out + first` bucket by bucket, hot rows' last. `starts` gets each bucket's
// start in `out`, and the end.
void partition(EntryRange entries, Bucketing, const HotRows&, Entry* out, uint32_t first,
               uint32_t* starts);

// A bucket has a range of entries in each piece.
struct BucketEntries {
  const Entry* entries;
  const uint32_t* starts;
  size_t stride;  // from one piece's starts to the next's
  size_t pieces;

  EntryRange operator[](size_t piece) const {
    return {entries + starts[piece * stride], entries + starts[piece * stride + 1]};
  }
};

// How many entries of scratch the functions below need for `count`. Whole cache lines.
constexpr int64_t room_for(int64_t count) {
  return ceil_div<int64_t>(2 * count + count / 2 + 5 * kLookahead, 8) * 8;
}

// A bucket's rows, as the update kernel takes them. Each list is padded for the lookahead.
struct Groups {
  Entry* singles;  // of rows seen once, unsorted
  uint32_t single_count;
  Entry* runs;  // the other rows
  uint32_t run_count;
  Entry* repeats;  // and their entries
};

// Groups `count` entries, at least one, whose rows differ in their low `row_bits` bits.
Groups group(BucketEntries, uint32_t count, int row_bits, bool singles_apart, Entry* room);

// Copies a bucket's entries from `begin` on to `room`, and pads them.
void copy_entries(BucketEntries, uint32_t begin, uint32_t count, Entry* room);

}  // namespace tbegen::cpu
