// The index of dense tables: a word on the device for each row on the host.
#pragma once

#include "cache/records.h"
#include "cache/victims.h"

namespace tbegen::cache {

// A word holds its row's slot, or this. During a turn, a missing row's is claimed: it holds
// kClaimed plus the row's first entry.
constexpr uint32_t kAbsent = UINT32_MAX;
constexpr uint32_t kClaimed = 0x80000000u;

struct DenseTable {
  uint32_t* words;
  int64_t first_id;
  uint32_t rows;
  uint32_t padding;
  int pool;  // kNoPool if kernels reach the table itself, and its ids stay as they are
  int is_on_device;
};

// Pointers to device memory.
struct DenseIndex {
  Pools pools;
  const DenseTable* tables;
  const Records* hosts;  // by table
  uint32_t* needs;       // by pool: the most slots that a refused turn wanted
  FaultSink sink;
  bool skips_bad_ids;
  bool is_silent = false;  // whether a bad id drops its step unreported
};

struct Feature {
  int table;  // or kNoTable
  int first_bag;
};

struct DenseBatch {
  IdArray indices;
  IdArray offsets;
  int ids;
  int bags;
  const Feature* features;
  int feature_count;
  int bag_scale;  // what `first_bag` is multiplied by
};

// A turn's result, with an entry for each id of its batches.
struct Translation {
  // Each pool has one more slot, which stands for padding and for what could not be given one.
  int64_t* slots;
  int32_t* tables;  // kNoTable unless the entry has a slot
  float* refused;   // 1 if a step on these slots must be dropped
  int entries;
};

enum class Purpose { kLookup, kUpdate, kPrefetch };

// Gives each id a slot. The slots hold their rows once the returned moves have run.
Moves translate(cudaStream_t, const DenseIndex&, const std::vector<DenseBatch>&, Purpose,
                const Translation&, const Allocate&);

// For a step: folds `*skip`, if given, into `*refused`, and marks the slots that will change.
void mark_dirty(cudaStream_t, const DenseIndex&, const Translation&, const float* skip,
                const uint8_t* frozen);

// Copies each dirty slot to the host. With `evicts`, it also empties the cache.
void write_back(cudaStream_t, const DenseIndex&, bool evicts, int blocks);

}  // namespace tbegen::cache
