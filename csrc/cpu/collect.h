// The first half of an update: checks a span and lists its occurrences. Tables are not touched.
#pragma once

#include "cpu/spans.h"

namespace tbegen::cpu {

struct CollectArgs {
  const Batch* batch;
  const Segment* segment;
  Span span;
  // The source of the span's first bag (first id, if not pooling).
  uint32_t first_source;
  // If set, gradient rows are copied to `packed[source * dim]`, as floats, with the mean applied.
  float* packed;
  int32_t* packed_winners;  // if set, the same for max pooling's winners
  // If set, the span's entries point into it, from `first_weighted` on.
  WeightedSource* weighted;
  uint32_t first_weighted;
};

// Returns the number of entries written, or kBadInput.
int64_t collect(const Context&, const CollectArgs&, Entry* entries);

}  // namespace tbegen::cpu
