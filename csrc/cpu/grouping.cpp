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
  constexpr int kBlock = 4;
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
    unrolled<size>([&](auto i) TBEGEN_LAMBDA { places[i] = next[digit_of(block[i].row())]++; });
    unrolled<size>([&](auto i) TBEGEN_LAMBDA { to[places[i]] = block[i]; });
  });
}

// A stable radix sort, least significant digit first. One reading counts every digit.
template <int Passes>
Entry* radix_sort(const EntryRange* ranges, size_t range_count, uint32_t count, int digit_bits,
                  SortSpace space) {
  const uint32_t mask = (1u << digit_bits) - 1;
  uint32_t next[Passes][1 << kMaxDigitBits];
  for (auto& counts : next) std::fill_n(counts, mask + 1, 0);
  size_t counted = 0;
  for (size_t r = 0; r < range_count; ++r) {
    in_blocks(ranges[r], [&](auto size, const Entry* block) TBEGEN_LAMBDA {
      prefetch_for_scatter(space.entries[0] + counted);
      if constexpr (Passes > 1) prefetch_for_scatter(space.entries[1] + counted);
      counted += size;
      unrolled<size * Passes>([&](auto i) TBEGEN_LAMBDA {
        ++next[i % Passes][(block[i / Passes].row() >> (i % Passes * digit_bits)) & mask];
      });
    });
  }
  EntryRange sorted{};
  for (int pass = 0; pass < Passes; ++pass) {
    counts_to_starts(next[pass], mask + 1);
    Entry* const to = space.entries[pass % 2];
    const auto digit_of = [=, shift = pass * digit_bits](uint32_t row) {
      return (row >> shift) & mask;
    };
    for (size_t r = 0; r < range_count; ++r) scatter(ranges[r], digit_of, next[pass], to);
    sorted = {to, to + count};
    ranges = &sorted;
    range_count = 1;
  }
  return space.entries[(Passes - 1) % 2];
}

}  // namespace

void partition(const Entry* entries, uint32_t count, Bucketing bucket_of, Entry* out,
               uint32_t* starts) {
  const uint32_t buckets = bucket_of.buckets();
  uint32_t next[(1 << kMaxBucketBits) + 1];
  std::fill_n(next, buckets + 1, 0);
  for (uint32_t i = 0; i < count; ++i) {
    prefetch_for_scatter(out + i);
    ++next[bucket_of(entries[i].row())];
  }
  counts_to_starts(next, buckets + 1);
  std::copy_n(next, buckets + 1, starts);
  scatter({entries, entries + count}, bucket_of, next, out);
}

Runs sort_into_runs(const EntryRange* ranges, size_t range_count, uint32_t count, int row_bits,
                    SortSpace space) {
  // Few entries take narrower digits, or clearing the counts would cost more than the sort.
  const int widest = std::clamp(bit_width(count), kMinDigitBits, kMaxDigitBits);
  const int passes = std::max(1, ceil_div(row_bits, widest));
  static constexpr decltype(&radix_sort<1>) kSorts[] = {
      radix_sort<1>, radix_sort<2>, radix_sort<3>, radix_sort<4>, radix_sort<5>, radix_sort<6>};
  Entry* const entries =
      kSorts[passes - 1](ranges, range_count, count, ceil_div(row_bits, passes), space);

  uint32_t* const starts = space.run_starts;
  int64_t runs = 0;
  uint32_t previous = kNoRow;
  for (uint32_t i = 0; i < count; ++i) {  // without a branch, which skewed ids would defeat
    const uint32_t row = entries[i].row();
    starts[runs] = i;
    runs += row != previous;
    previous = row;
  }
  std::fill_n(starts + runs, kLookahead + 1, count);
  std::fill_n(entries + count, kLookahead + 1, entries[count - 1]);
  return {entries, runs};
}

}  // namespace tbegen::cpu
