// Brings each row's occurrences together, for an update or a norm.
//
// After each table has planned its work, there are two parallel phases. The first checks the
// batches, and splits each table's occurrences into buckets by row. The second sorts each bucket
// and hands its rows over. A row's occurrences keep their order throughout, so its sum does not
// depend on how the work was cut.
#pragma once

#include "cpu/buffer.h"
#include "cpu/table_work.h"

namespace tbegen::cpu {

// Grows with the number of ids in a step, not with the tables' sizes or the threads.
struct Workspace {
  std::vector<Use> uses;
  std::vector<TableWork> work;
  Buffer<Entry> entries;
  Buffer<WeightedSource> weighted;
  Buffer<float> packed;
  Buffer<float> slice_sums;
  Buffer<Entry> rooms;
  Buffer<char> scalars;
};

class RowConsumer {
 public:
  // Called once the batches are known to be good. If it returns false, no rows follow.
  virtual bool begin() = 0;
  // Called from several threads, with each row in one list. `table` is a place among the uses.
  virtual void take(uint32_t table, const RowList&) noexcept = 0;

 protected:
  ~RowConsumer() = default;
};

// Throws for a bad batch.
void run_phases(const Context&, const std::vector<TableUses>&, Workspace&, RowConsumer&);

}  // namespace tbegen::cpu
