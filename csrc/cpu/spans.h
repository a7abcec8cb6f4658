// Cutting a batch into tasks, and explaining one that a task found fault with.
#pragma once

#include <algorithm>

#include "common/batch.h"
#include "common/library.h"
#include "cpu/kernels.h"

namespace tbegen::cpu {

// What stays the same from one call to the next.
struct Context {
  const Library& library;
  const Kernels& kernels;
  const std::vector<Table>& tables;
  const std::vector<std::string>& names;

  size_t index_of(const Table& table) const { return &table - tables.data(); }
};

// What `ids` of a table's `all_ids` cost, in no unit; a large table misses the cache more. Lookups
// and updates both share tables out by it, so that a thread updates the rows that it has just read.
inline int64_t cost(int64_t ids, int64_t all_ids, const Table& table) {
  const int64_t misses_in_16 = 16 * std::min<int64_t>(all_ids, table.rows / 4) / (all_ids + 1);
  return ids * (8 + misses_in_16) * (table.dim + 32) / 8;
}

// Each segment's span. Throws if the offsets between segments are malformed.
std::vector<Span> segment_spans(const Context&, const Batch&);

// Appends `span` cut into about `parts` spans of equal work. Throws as above.
void cut(const Context&, const Batch&, Span span, int64_t parts, std::vector<Span>& out);

// For pooling "none", whose kernels do not read the offsets.
bool offsets_ascend(const Batch&, Span);

// Throws the batch's first fault. Slow, so that the kernels need only notice that there is one.
[[noreturn]] void throw_first_fault(const Context&, const Batch&);

}  // namespace tbegen::cpu
