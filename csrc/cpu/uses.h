// A step's ids, table by table.
#pragma once

#include "cpu/spans.h"

namespace tbegen::cpu {

// A whole segment of a batch.
struct Use {
  const Batch* batch;
  const Segment* segment;
  Span span;
};

struct TableUses {
  const Table* table;
  Use* first;
  size_t count;
  int64_t ids, bags;
  bool is_weighted;  // whether its entries need WeightedSources

  const Use* begin() const { return first; }
  const Use* end() const { return first + count; }
  int64_t cost_of(int64_t some_ids) const { return cost(some_ids, ids, *table); }
};

// The tables that the step uses and that are not frozen. Their uses are kept in `uses`, in order.
// Throws if the offsets between segments are malformed.
std::vector<TableUses> find_uses(const Context&, const Step&, std::vector<Use>& uses);

}  // namespace tbegen::cpu
