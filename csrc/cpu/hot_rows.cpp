#include "cpu/hot_rows.h"

#include <algorithm>

#include "cpu/simd.h"

namespace tbegen::cpu {
namespace {

// How many of the sample's ids stand for a share, an overfull bucket and a hot row in one. Several
// rows can meet in a bucket, and neighbours always do.
constexpr int kHitsOfShare = 16, kHitsOfOverfull = 24, kHitsOfHot = 4;
// The sums of a hot row's slices take `dim / 64` bytes for each of its ids.
constexpr int kWidestRow = 4096;

// About one id in `step`, at varying distances, because bags may repeat a pattern.
std::vector<uint32_t> sample(const TableUses& uses, int64_t step) {
  std::vector<uint32_t> rows;
  int64_t position = 0;
  uint64_t draws = 0;
  for (const Use& use : uses) {
    while (position < use.span.ids()) {
      const uint64_t id = use.batch->indices[use.span.id_begin + position];
      if (id < uses.table->rows && id != uses.table->padding) rows.push_back(uint32_t(id));
      position += 1 + rounding::mix(++draws) % (2 * step);
    }
    position -= use.span.ids();
  }
  return rows;
}

}  // namespace

void HotRows::find(const TableUses& uses, Bucketing bucket_of, int64_t share) {
  count_ = 0;
  if (bucket_of.buckets() == 1 || uses.ids <= share || uses.table->dim > kWidestRow) return;

  std::vector<uint32_t> rows = sample(uses, share / kHitsOfShare);
  uint32_t bucket_hits[1 << kMaxBucketBits] = {};
  for (uint32_t row : rows) ++bucket_hits[bucket_of(row)];
  const auto has_room = [&](uint32_t row) { return bucket_hits[bucket_of(row)] < kHitsOfOverfull; };
  rows.erase(std::remove_if(rows.begin(), rows.end(), has_room), rows.end());

  std::sort(rows.begin(), rows.end());
  std::vector<std::pair<int64_t, uint32_t>> found;  // hits and row
  for (auto begin = rows.begin(), end = begin; begin != rows.end(); begin = end) {
    end = std::upper_bound(begin, rows.end(), *begin);
    if (end - begin >= kHitsOfHot) found.emplace_back(end - begin, *begin);
  }
  if (found.empty()) return;

  std::sort(found.rbegin(), found.rend());  // of two that want one slot, the hotter gets it
  slots_.assign(1 << kSlotBits, {kNoRow, 0});
  for (const auto& [hits, row] : found) {
    Slot& slot = slots_[slot_of(row)];
    if (slot.row == kNoRow && count_ < kMost) slot = {row, count_++};
  }
}

void join_slices(float* total, int64_t slices, int dim) {
  for (const float* slice = total + dim; slice != total + slices * dim; slice += dim) {
    int column = 0;
    for (; column + kLanes <= dim; column += kLanes) {
      store<kLanes>(total + column, load<kLanes>(total + column) + load<kLanes>(slice + column));
    }
    for (; column < dim; ++column) total[column] += slice[column];
  }
}

}  // namespace tbegen::cpu
