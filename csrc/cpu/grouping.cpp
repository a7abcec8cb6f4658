#include "cpu/grouping.h"

#include <algorithm>

namespace tbegen::cpu {
namespace {

constexpr int kMaxDigitBits = 11;
constexpr int kMinDigitBits = 6;

void counts_to_starts(uint32_t* counts, uint32_t size) {
  uint32_t start = 0;
  for (uint32_t i = 0; i < size; ++i) start += std::exchange(counts[i], start);
}

// Calls f(Int<N>, entries) on copies of a few entries at a time. A load may have to wait until the
// addresses of earlier stores are known, so the loops below do all their loads first.
template <class F>
TBEGEN_INLINE void in_blocks(EntryRange range, F&& f) {
  constexpr int kBlock = 8;
  const Entry* from = range.begin;
  for (; range.end - from >= kBlock; from += kBlock) {
    Entry block[kBlock];
    unrolled<kBlock>([&](auto i) TBEGEN_LAMBDA { block[i] = from[i]; });
    f(Int<kBlock>{}, block);
  }
  for (; from != range.end; ++from) {
    const Entry entry = *from;
    f(Int<1>{}, &entry);
  }
}

// The last bucket's rows pushed the scratch out of the cache, and scattered stores would wait for
// each line in turn. So it is fetched in order while the digits are counted.
TBEGEN_INLINE void prefetch_for_scatter(const Entry* entry) { __builtin_prefetch(entry, 1); }

// Moves each entry to the next free place for its digit.
template <class Digit>
TBEGEN_INLINE void scatter(EntryRange range, Digit digit_of, uint32_t* next, Entry* to) {
  in_blocks(range, [&](auto size, const Entry* block) TBEGEN_LAMBDA {
    uint32_t places[size];
    unrolled<size>([&](auto i) TBEGEN_LAMBDA { places[i] = next[digit_of(block[i])]++; });
    unrolled<size>([&](auto i) TBEGEN_LAMBDA { to[places[i]] = block[i]; });
  });
}

// A stable radix sort, least significant digit first. One reading counts every digit.
template <int Passes>
Entry* radix_sort(BucketEntries ranges, uint32_t count, int digit_bits, Entry* const* space) {
  const uint32_t mask = (1u << digit_bits) - 1;
  uint32_t next[Passes][1 << kMaxDigitBits];
  for (auto& counts : next) std::fill_n(counts, mask + 1, 0);
  size_t counted = 0;
  for (size_t r = 0; r < ranges.pieces; ++r) {
    in_blocks(ranges[r], [&](auto size, const Entry* block) TBEGEN_LAMBDA {
      prefetch_for_scatter(space[0] + counted);
      if constexpr (Passes > 1) prefetch_for_scatter(space[1] + counted);
      counted += size;
      unrolled<size * Passes>([&](auto i) TBEGEN_LAMBDA {
        ++next[i % Passes][(block[i / Passes].row() >> (i % Passes * digit_bits)) & mask];
      });
    });
  }
  const uint32_t whole[] = {0, count};
  for (int pass = 0; pass < Passes; ++pass) {
    counts_to_starts(next[pass], mask + 1);
    Entry* const to = space[pass % 2];
    const auto digit_of = [=, shift = pass * digit_bits](Entry entry) {
      return (entry.row() >> shift) & mask;
    };
    for (size_t r = 0; r < ranges.pieces; ++r) scatter(ranges[r], digit_of, next[pass], to);
    ranges = {to, whole, 0, 1};
  }
  return space[(Passes - 1) % 2];
}

// One stable pass. `next` gets where each digit's entries end.
template <class Digit>
TBEGEN_INLINE void sort_by_digit(EntryRange range, Digit digit_of, uint32_t digits, Entry* to,
                                 uint32_t* next) {
  std::fill_n(next, digits, 0);
  size_t counted = 0;
  in_blocks(range, [&](auto size, const Entry* block) TBEGEN_LAMBDA {
    prefetch_for_scatter(to + counted);
    counted += size;
    unrolled<size>([&](auto i) TBEGEN_LAMBDA { ++next[digit_of(block[i])]; });
  });
  counts_to_starts(next, digits);
  scatter(range, digit_of, next, to);
}

void pad(Entry* list, uint32_t count) {
  if (count) std::fill_n(list + count, kLookahead, Entry(list[count - 1]));
}

// Copies entries whose row is seen once to `singles`, and the others to `rest`. Returns how many
// singles there are. Rows are told apart by a hash, so a few singles may go with the rest.
uint32_t separate(BucketEntries entries, uint32_t count, int row_bits, Entry* singles, Entry* rest,
                  uint32_t* marks) {
  // Two bits for each hash: seen, and seen again.
  const int bits = std::clamp(row_bits, 4, std::min(32, bit_width(count) + 3));
  const uint32_t factor = row_bits <= bits ? 1u << (32 - bits) : 0x9E3779B9u;
  const auto hash_of = [=](Entry entry)
                           TBEGEN_LAMBDA { return entry.row() * factor >> (32 - bits); };
  std::fill_n(marks, 1u << (bits - 4), 0);
  size_t counted = 0;
  for (size_t piece = 0; piece < entries.pieces; ++piece) {
    in_blocks(entries[piece], [&](auto size, const Entry* block) TBEGEN_LAMBDA {
      prefetch_for_scatter(singles + counted);
      prefetch_for_scatter(rest + counted);
      counted += size;
      unrolled<size>([&](auto i) TBEGEN_LAMBDA {
        const uint32_t hash = hash_of(block[i]), seen = 1u << (2 * hash % 32);
        marks[hash / 16] |= (marks[hash / 16] & seen) + seen;
      });
    });
  }
  size_t placed = 0, again = 0;
  for (size_t piece = 0; piece < entries.pieces; ++piece) {
    in_blocks(entries[piece], [&](auto size, const Entry* block) TBEGEN_LAMBDA {
      uint32_t is_again[size];
      unrolled<size>([&](auto i) TBEGEN_LAMBDA {
        const uint32_t hash = hash_of(block[i]);
        is_again[i] = marks[hash / 16] >> (2 * hash % 32) >> 1 & 1;
      });
      unrolled<size>([&](auto i) TBEGEN_LAMBDA {  // without a branch, which skewed ids would defeat
        singles[placed + i - again] = rest[again] = block[i];
        again += is_again[i];
      });
      placed += size;
    });
  }
  return count - again;
}

// Lists each row of the sorted entries, with where its run ends. Returns how many there are.
uint32_t find_runs(const Entry* sorted, uint32_t count, Entry* runs) {
  size_t run = 0;
  uint32_t row = sorted[0].row(), end = 0;
  in_blocks({sorted, sorted + count}, [&](auto size, const Entry* block) TBEGEN_LAMBDA {
    unrolled<size>([&](auto i) TBEGEN_LAMBDA {
      run += block[i].row() != row;
      row = block[i].row();
      runs[run] = {row, ++end};
    });
  });
  return run + 1;
}

}  // namespace

void partition(EntryRange entries, Bucketing bucket_of, const HotRows& hot_rows, Entry* out,
               uint32_t first, uint32_t* starts) {
  const uint32_t usual = bucket_of.buckets(), buckets = usual + hot_rows.count();
  uint32_t ends[(1 << kMaxBucketBits) + HotRows::kMost];
  const auto usual_bucket = [=](Entry entry) TBEGEN_LAMBDA { return bucket_of(entry.row()); };
  const auto any_bucket = [&](Entry entry) TBEGEN_LAMBDA {
    return hot_rows.number(entry.row(), usual, usual_bucket(entry));
  };
  if (hot_rows.count()) {
    sort_by_digit(entries, any_bucket, buckets, out + first, ends);
  } else {
    sort_by_digit(entries, usual_bucket, buckets, out + first, ends);
  }
  starts[0] = first;
  for (uint32_t b = 0; b < buckets; ++b) starts[b + 1] = first + ends[b];
}

Groups group(BucketEntries entries, uint32_t count, int row_bits, bool singles_apart, Entry* room) {
  const size_t size = size_t(count) + 2 * kLookahead;
  Entry* const rest = room + size;
  Groups groups{room, 0, nullptr, 0, nullptr};
  uint32_t whole[2] = {};
  // Few rows are seen once unless there are many more rows than entries.
  if (singles_apart && int64_t(1) << row_bits >= 4 * int64_t(count)) {
    groups.single_count =
        separate(entries, count, row_bits, room, rest, reinterpret_cast<uint32_t*>(rest + size));
    pad(room, groups.single_count);
    whole[1] = count -= groups.single_count;
    entries = {rest, whole, 0, 1};
    if (count == 0) return groups;
  }
  Entry* const space[] = {room + groups.single_count + kLookahead, rest};
  // Few entries take narrower digits, or clearing the counts would cost more than the sort.
  const int widest = std::clamp(bit_width(count), kMinDigitBits, kMaxDigitBits);
  const int passes = std::max(1, ceil_div(row_bits, widest));
  static constexpr decltype(&radix_sort<1>) kSorts[] = {
      radix_sort<1>, radix_sort<2>, radix_sort<3>, radix_sort<4>, radix_sort<5>, radix_sort<6>};
  groups.repeats = kSorts[passes - 1](entries, count, ceil_div(row_bits, passes), space);
  groups.runs = space[passes % 2];
  groups.run_count = find_runs(groups.repeats, count, groups.runs);
  pad(groups.repeats, count);
  pad(groups.runs, groups.run_count);
  return groups;
}

void copy_entries(BucketEntries entries, uint32_t begin, uint32_t count, Entry* room) {
  int64_t skipped = begin;
  Entry* next = room;
  for (size_t piece = 0; next != room + count; ++piece) {
    const EntryRange range = entries[piece];
    const Entry* const from = range.begin + std::min(skipped, range.end - range.begin);
    skipped -= from - range.begin;
    next = std::copy_n(from, std::min(range.end - from, room + count - next), next);
  }
  pad(room, count);
}

}  // namespace tbegen::cpu
