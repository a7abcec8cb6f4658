#include "cpu/spans.h"

namespace tbegen::cpu {

std::vector<Span> segment_spans(const Context& context, const Batch& batch) {
  std::vector<Span> spans;
  spans.reserve(batch.segments.size());
  int64_t begin = 0;
  for (const Segment& segment : batch.segments) {
    const int64_t end = batch.offsets[segment.first_bag + segment.bags];
    if (end < begin || end > batch.ids) throw_first_fault(context, batch);
    spans.push_back({segment.first_bag, segment.first_bag + segment.bags, begin, end});
    begin = end;
  }
  if (batch.offsets[0] != 0 || begin != batch.ids) throw_first_fault(context, batch);
  return spans;
}

void cut(const Context& context, const Batch& batch, Span span, int64_t parts,
         std::vector<Span>& out) {
  for (; parts > 1; --parts) {
    int64_t bag = span.bag_begin + (span.bag_end - span.bag_begin) / parts;
    int64_t id = span.id_begin + (span.id_end - span.id_begin) / parts;
    if (context.library.pooling != Pooling::kNone) {
      // The first bag at which ids and bags together reach their share.
      const int64_t goal = bag + id;
      bag = span.bag_begin;
      for (int64_t high = span.bag_end; bag < high;) {
        const int64_t middle = (bag + high) / 2;
        batch.offsets[middle] < goal - middle ? bag = middle + 1 : high = middle;
      }
      id = batch.offsets[bag];
      if (id < span.id_begin || id > span.id_end) throw_first_fault(context, batch);
    }
    out.push_back({span.bag_begin, bag, span.id_begin, id});
    span.bag_begin = bag;
    span.id_begin = id;
  }
  out.push_back(span);
}

bool offsets_ascend(const Batch& batch, Span span) {
  bool ascend = true;
  for (int64_t bag = span.bag_begin; bag < span.bag_end; ++bag) {
    ascend &= batch.offsets[bag] <= batch.offsets[bag + 1];
  }
  return ascend;
}

void throw_first_fault(const Context& context, const Batch& batch) {
  for (int64_t i = 0; i <= batch.bags; ++i) {
    if (!offset_is_valid(batch.offsets, i, batch.bags, batch.ids)) {
      throw_bad_offset(i, batch.offsets[i], batch.ids);
    }
  }
  for (const Segment& segment : batch.segments) {
    if (segment.table == kNoTable) continue;
    const int64_t rows = context.tables[segment.table].rows;
    const int64_t end = std::min(batch.ids, batch.offsets[segment.first_bag + segment.bags]);
    for (int64_t i = std::max<int64_t>(0, batch.offsets[segment.first_bag]); i < end; ++i) {
      const int64_t id = batch.indices[i];
      if (context.tables[segment.table].encoding.is_pruned_id(id)) continue;
      if (id < 0 || id >= rows) throw_bad_id(table_name(context.names, segment.table), rows, i, id);
    }
  }
  refuse("indices or offsets changed during the call; do not write to them from another thread");
}

}  // namespace tbegen::cpu
