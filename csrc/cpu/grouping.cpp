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

// A stable radix sort, least significant digit first. One reading counts every digit.
template <int Passes>
Entry* radix_sort(const EntryRange* ranges, size_t range_count, uint32_t count, int digit_bits,
                  SortSpace space) {
  const uint32_t mask = (1u << digit_bits) - 1;
  uint32_t next[Passes][1 << kMaxDigitBits];
  for (auto& counts : next) std::fill_n(counts, mask + 1, 0);
  for (size_t r = 0; r < range_count; ++r) {
    for (const Entry *entry = ranges[r].begin, *end = ranges[r].end; entry != end; ++entry) {
      const uint32_t row = entry->row;
      unrolled<Passes>([&](auto pass)
                           TBEGEN_LAMBDA { ++next[pass][(row >> (pass * digit_bits)) & mask]; });
    }
  }
  for (int pass = 0; pass < Passes; ++pass) {
    uint32_t* const places = next[pass];
    counts_to_starts(places, mask + 1);
    Entry* const to = space.entries[pass % 2];
    const auto scatter = [=, shift = pass * digit_bits](EntryRange range) {
      for (const Entry* from = range.begin; from != range.end; ++from) {
        const Entry entry = *from;
        to[places[(entry.row >> shift) & mask]++] = entry;
      }
    };
    const Entry* const previous = space.entries[(pass + 1) % 2];
    pass == 0 ? void(std::for_each(ranges, ranges + range_count, scatter))
              : scatter({previous, previous + count});
  }
  return space.entries[(Passes - 1) % 2];
}

}  // namespace

void partition(const Entry* entries, uint32_t count, int bucket_bits, Entry* out,
               uint32_t* starts) {
  const uint32_t buckets = 1u << bucket_bits;
  uint32_t next[(1 << kMaxBucketBits) + 1];
  std::fill_n(next, buckets + 1, 0);
  for (uint32_t i = 0; i < count; ++i) ++next[bucket_of(entries[i].row, bucket_bits)];
  counts_to_starts(next, buckets + 1);
  std::copy_n(next, buckets + 1, starts);
  for (uint32_t i = 0; i < count; ++i) {
    const Entry entry = entries[i];
    out[next[bucket_of(entry.row, bucket_bits)]++] = entry;
  }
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
    const uint32_t row = entries[i].row;
    starts[runs] = i;
    runs += row != previous;
    previous = row;
  }
  std::fill_n(starts + runs, kLookahead + 1, count);
  std::fill_n(entries + count, kLookahead + 1, entries[count - 1]);
  return {entries, runs};
}

}  // namespace tbegen::cpu
