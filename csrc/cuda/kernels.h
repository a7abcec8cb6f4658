// The seam between the generated CUDA kernels and the code that launches them.
#pragma once

#include "common/batch.h"

namespace tbegen::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 128;
constexpr int kWarpsPerBlock = kBlock / kWarp;

// For __launch_bounds__, which caps registers by asking that so many blocks fit a multiprocessor.
constexpr int blocks_with_registers(int registers) {
  return registers > 128 ? 1 : 65536 / kBlock / registers;
}

// The first bad id or offset that a kernel met, kept until the host raises it.
struct Fault {
  int claimed;
  int table;
  int64_t position;
  int64_t value;
  int64_t limit;  // the table's rows, or the number of ids
};

struct Faults {
  Fault offset;
  Fault id;
};

struct FaultSink {
  Faults* faults;  // in device memory
  int* host_flag;  // in mapped host memory, where the host sees it without synchronising
  int* dropped;    // set to cancel the update that is being planned; otherwise null
};

struct DeviceTable {
  void* weight;
  uint32_t rows;
  uint32_t padding;
  int width;
  uint32_t value_bits;  // its features' columns and strides, or-ed: gives their alignment
  uint64_t first_key;   // a row's sort key is this plus its number
  uint64_t name_hash;
  RowIds ids;
  Encoding encoding;
};

struct BatchArgs {
  IdArray indices;
  IdArray offsets;
  const float* sample_weights;
  void* values;
  int64_t value_count;
  int ids;
  int bags;
  const DeviceTable* tables;
  const Segment* segments;
  int segment_count;
  // Unless 0, every segment has this many bags, and `segments` describes a batch of one.
  int batch_size;
  int bags_for_warp;  // on average: a warp's share is measured in ids and bags together
  int shares;
  FaultSink sink;
  bool skip_bad_ids;
};

// A run is a row's occurrences among the sorted ids. One lane group sums a short one. A longer one
// is cut into slices, counted from its start, and a warp sums each. These two fix the order of
// sums.
constexpr int kShortRun = 16;
constexpr int kSlice = 128;

// A run has 24 bits for its table.
constexpr int kMaxTables = 16'777'215;

struct alignas(16) Run {
  uint32_t row;
  uint32_t table : 24;
  uint32_t length : 8;  // 0 for a long run whose sum waits in the warp's staging row
  int first;
  uint32_t source;  // of its first occurrence
};

struct Slice {
  uint32_t row;
  int table;
  int first, length;  // of the whole run
  int number;
};

// Zeroed when a step's plan begins.
struct StepState {
  int dropped;
  int runs, slices;  // the lengths of the lists
  int taken;         // the pieces of work handed out, after each warp's first
  uint64_t key;      // for rounding noise
};

struct BeginStepArgs {
  Hyperparameter hyperparameters[kMaxHyperparameters];
  Clock clock;
  StepState* state;
  void* scalars;
};

// What planning leaves for the update. The order of the lists affects no result.
struct Work {
  StepState* state;
  uint32_t* sources;  // where each sorted occurrence's gradient starts
  float* scales;      // its per-sample weight, over the bag's size in a mean; null if all are 1
  Run* runs;
  Slice* slices;
  int* arrivals;  // the finished slices of the run that starts at p, at p / kSlice
};

struct UpdateArgs {
  Work work;
  const DeviceTable* tables;
  void* const* states;    // table by table
  const uint8_t* frozen;  // by table, or null
  const void* grad;
  uint32_t grad_address_bits;  // with a table's `value_bits`, gives the alignment of its rows
  const void* scalars;
  float* partials;  // two rows for every kSlice occurrences
  float* staging;   // a row for each warp
  int row_stride;   // of both
  int groups;       // the lane groups in a warp, for the widest table
};

struct WidthInfo {
  int lanes;
  int tiles;  // how many accesses by all its lanes cover a row
};

struct Kernels {
  const WidthInfo* widths;
  // `parts` warps share a row's tiles.
  void (*forward)(BatchArgs, int parts, unsigned long long* skipped);
  void (*sample_weight_gradient)(BatchArgs, float* result);
  void (*begin_step)(BeginStepArgs);
  void (*update_rows)(UpdateArgs);
  int scalar_bytes;
  int ids_for_warp;
};

}  // namespace tbegen::cuda
