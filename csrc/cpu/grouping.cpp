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

// Moves rows seen once to `singles`, closes up the others, and lists their runs. There is no
// branch, which skewed ids would defeat.
Groups separate(Entry* sorted, uint32_t count, Entry* singles, Entry* runs) {
  size_t single_count = 0, repeat_count = 0, run_count = 0, is_first = 1;
  const auto place = [&](Entry entry, uint32_t next_row) TBEGEN_LAMBDA {
    const size_t is_last = entry.row() != next_row, is_single = is_first & is_last;
    singles[single_count] = sorted[repeat_count] = entry;
    single_count += is_single;
    repeat_count += is_single ^ 1;
    runs[run_count] = {entry.row(), uint32_t(repeat_count)};
    run_count += is_last ^ is_single;
    is_first = is_last;
  };
  Entry previous = sorted[0];
  in_blocks({sorted + 1, sorted + count}, [&](auto size, const Entry* block) TBEGEN_LAMBDA {
    unrolled<size>([&](auto i)
                       TBEGEN_LAMBDA { place(std::exchange(previous, block[i]), block[i].row()); });
  });
  place(previous, kNoRow);
  pad(singles, single_count);
  pad(sorted, repeat_count);
  pad(runs, run_count);
  return {singles, uint32_t(single_count),
          runs,    uint32_t(run_count),
          sorted,  sorted + repeat_count + kLookahead};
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

Groups group(BucketEntries entries, uint32_t count, int row_bits, Entry* room) {
  const size_t size = size_t(count) + 2 * kLookahead;
  Entry* const space[] = {room, room + size};
  // Few entries take narrower digits, or clearing the counts would cost more than the sort.
  const int widest = std::clamp(bit_width(count), kMinDigitBits, kMaxDigitBits);
  const int passes = std::max(1, ceil_div(row_bits, widest));
  static constexpr decltype(&radix_sort<1>) kSorts[] = {
      radix_sort<1>, radix_sort<2>, radix_sort<3>, radix_sort<4>, radix_sort<5>, radix_sort<6>};
  Entry* const sorted = kSorts[passes - 1](entries, count, ceil_div(row_bits, passes), space);
  return separate(sorted, count, space[passes % 2], room + 2 * size);
}

void order_singles(Groups& groups, uint32_t sources) {
  constexpr int kBits = 8;
  if (groups.single_count < 1 << kBits) return;
  const int shift = std::max(0, bit_width(sources - 1) - kBits);
  const auto digit_of = [=](Entry entry) TBEGEN_LAMBDA { return entry.source() >> shift; };
  uint32_t ends[1 << kBits];
  sort_by_digit({groups.singles, groups.singles + groups.single_count}, digit_of, 1 << kBits,
                groups.spare, ends);
  std::swap(groups.singles, groups.spare);
  pad(groups.singles, groups.single_count);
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
