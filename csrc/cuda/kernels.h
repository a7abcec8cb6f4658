// The seam between the generated CUDA kernels and the code that launches them.
#pragma once

#include "common/batch.h"

namespace tbegen::cuda {

constexpr int kWarp = 32;
// Kernels ask for one such block on a multiprocessor. With no figure, ptxas spills to fit more.
constexpr int kBlock = 128;
constexpr int kWarpsPerBlock = kBlock / kWarp;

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
  int* dropped;    // set to cancel the current update; null in a lookup
};

// A segment and its table.
struct Feature {
  const void* weight;
  union {
    const int32_t* remapping;  // in a lookup; see Encoding
    uint64_t first_key;  // in an update: a row's sort key is this plus its number, unless kFrozen
  };
  int64_t value_offset;
  int64_t value_stride;
  uint32_t rows;
  uint32_t padding;
  int first_bag;
  int bags;
  uint32_t first_block;
  int table : 20;
  int width : 12;
  uint32_t stored_rows;
  uint32_t row_bytes : 31;
  uint32_t allows_pruned_ids : 1;

  TBEGEN_INLINE bool is_pruned_id(int64_t id) const { return allows_pruned_ids && id == kPrunedId; }
};

constexpr uint64_t kFrozen = UINT64_MAX;
constexpr int kMaxTables = (1 << 19) - 1;
constexpr int kMaxWidths = (1 << 11) - 1;
// Features travel as kernel arguments, which need no upload and which a CUDA graph keeps.
constexpr int kFeaturesPerLaunch = 60;
// With about one id a bag, a lane group takes this many bags, to have as many rows in flight.
constexpr int kShortBags = 4;

struct BatchArgs {
  IdArray indices;
  IdArray offsets;
  const float* sample_weights;
  void* values;
  int ids;
  int bags;
  FaultSink sink;
  bool skip_bad_ids;
  bool is_first, is_last;  // among the batch's launches
  int feature_count;
  Feature features[kFeaturesPerLaunch];
};

// What is sorted along with a row's key.
struct alignas(8) Occurrence {
  uint32_t grad_offset;
  float scale;  // the per-sample weight, over the bag's size in a mean
};

struct DeviceTable {
  void* weight;
  RowIds ids;
  uint64_t first_key;
  uint64_t name_hash;
  int width;
  uint32_t grad_address_bits;  // all its gradient rows' addresses, or-ed: gives their alignment
};

// Written on the device when a step begins.
struct StepState {
  int dropped;
  uint64_t key;  // for rounding noise
};

struct BeginStepArgs {
  Hyperparameter hyperparameters[kMaxHyperparameters];
  Clock clock;
  StepState* state;
  void* scalars;
};

// 32 bits where all the tables' rows fit in them.
struct Keys {
  void* data;
  bool wide;

  TBEGEN_INLINE uint64_t operator[](int i) const {
    return wide ? static_cast<const uint64_t*>(data)[i] : static_cast<const uint32_t*>(data)[i];
  }

  TBEGEN_INLINE void set(int i, uint64_t key) const {
    wide ? void(static_cast<uint64_t*>(data)[i] = key)
         : void(static_cast<uint32_t*>(data)[i] = uint32_t(key));
  }
};

// A row's occurrences are summed in slices of this many, counted from its first.
constexpr int kSlice = 128;

struct UpdateArgs {
  Keys keys;  // sorted
  const Occurrence* occurrences;
  int count;
  uint64_t no_key;  // marks what is left out, and sorts last
  const DeviceTable* tables;
  int table_count;
  void* const* states;  // table by table
  const void* grad;
  const StepState* step;
  const void* scalars;
  float* partials;  // the sum of the slice that starts at p is row p / kSlice
  float* staging;   // a row for each warp, for gradients too wide for registers
  int row_stride;   // of both
  int tile;         // how many sorted entries a warp takes at a time
};

struct WidthInfo {
  int lanes;
  int tiles;  // how many accesses by all its lanes cover a row
  bool in_registers;
};

struct Kernels {
  const WidthInfo* widths;
  void (*forward)(BatchArgs, int bags_per_group, unsigned long long* skipped);
  void (*sample_weight_gradient)(BatchArgs, float* result);
  void (*begin_step)(BeginStepArgs);
  void (*sum_slices)(UpdateArgs);
  void (*update_rows)(UpdateArgs);
  int scalar_bytes;
};

}  // namespace tbegen::cuda
