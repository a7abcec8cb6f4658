#include "cpu/uses.h"

namespace tbegen::cpu {

std::vector<TableUses> find_uses(const Context& context, const Step& step, std::vector<Use>& uses) {
  std::vector<TableUses> tables(context.tables.size());
  size_t total = 0;
  for (const Batch& batch : step.batches) {
    for (const Segment& segment : batch.segments) {
      if (segment.table != kNoTable) ++tables[segment.table].count;
    }
    total += batch.segments.size();
  }
  uses.resize(total);
  Use* next = uses.data();
  for (size_t t = 0; t < tables.size(); ++t) {
    tables[t] = {&context.tables[t], std::exchange(next, next + tables[t].count), 0, 0, 0, false};
  }
  for (const Batch& batch : step.batches) {
    const std::vector<Span> spans = segment_spans(context, batch);
    for (size_t s = 0; s < spans.size(); ++s) {
      const Segment& segment = batch.segments[s];
      if (segment.table == kNoTable || step.frozen[segment.table]) continue;
      TableUses& table = tables[segment.table];
      table.first[table.count++] = {&batch, &segment, spans[s]};
      table.ids += spans[s].ids();
      table.bags += segment.bags;
      table.is_weighted |= batch.sample_weights || context.library.pooling == Pooling::kMax;
    }
  }
  const auto is_unused = [](const TableUses& table) { return table.count == 0; };
  tables.erase(std::remove_if(tables.begin(), tables.end(), is_unused), tables.end());
  return tables;
}

}  // namespace tbegen::cpu
