// A lookup's arguments as plain memory, and the errors that they can cause.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/types.h"

namespace tbegen {

// Stands for the table of a feature that a step leaves out. Its ids are not read.
constexpr int kNoTable = -1;

// Consecutive bags that read one table: a feature, or one rank's part of a feature.
struct Segment {
  int table;
  int64_t first_bag;
  int64_t bags;
  // When pooling, bag `first_bag + i` has its values at `value_offset + i * value_stride`.
  int64_t value_offset;
  int64_t value_stride;
};

struct Batch {
  IdArray indices;
  IdArray offsets;
  const float* sample_weights;  // or null
  int64_t ids;
  int64_t bags;
  std::vector<Segment> segments;  // in the order of their bags
  void* values;                   // the output, or its gradient
  int64_t value_count;
  // For max pooling, laid out as `values`: the position in `indices` of the first id that has each
  // maximum. A lookup writes them unless this is null. Only the winner gets that number's gradient.
  int32_t* winners = nullptr;
  // If not, each of the tables' own features is one segment, and all are equally long.
  bool has_own_layout = false;
  int64_t ticket = 0;  // if not 0, names a training lookup to the update that follows it
};

// A number, or a 0-d tensor in device memory.
struct Hyperparameter {
  double value;
  const void* data;
  Dtype dtype;
};

// A module keeps its step and seed in tensors; the public op passes numbers.
struct Clock {
  int64_t* step_counter;  // advanced by the update; if null, `step` is used
  const int64_t* seed_source;
  int64_t step;
  int64_t seed;

  TBEGEN_INLINE void advance() {
    if (step_counter) {
      step = ++*step_counter;
      seed = *seed_source;
    }
  }
};

// The bits of Step::rules. Those on rows concern a row's summed and scaled gradient.
enum Rule {
  kSkipZeroRows = 1,     // a row whose gradient is all zeros is left as it is
  kRefuseNonFinite = 2,  // so is one with an infinity or NaN, and then throw_non_finite is due
  kWasChecked = 4,       // CUDA drops a step with a bad batch silently: its lookup reports that
};

// One optimizer step on the summed gradient of its batches.
struct Step {
  std::vector<Batch> batches;
  std::vector<Hyperparameter> hyperparameters;
  std::vector<bool> frozen;  // by table
  Clock clock;
  // These two are on the tables' device, and may be null. The sum of a row of table t is multiplied
  // by scales[t * scale_stride]. If *skip is not 0, no row changes and no count advances.
  const float* scales = nullptr;
  const float* skip = nullptr;
  int scale_stride = 0;
  int rules = 0;
};

template <class... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// torch raises these as ValueError.
template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void refuse(const Parts&... parts) {
  throw std::invalid_argument(message(parts...));
}

inline std::string table_name(const std::vector<std::string>& names, size_t table) {
  return table < names.size() ? names[table] : message("table_", table);
}

// torch raises this as IndexError.
[[noreturn]] void throw_bad_id(const std::string& table, int64_t rows, int64_t position, int64_t id,
                               const char* note = "");
[[noreturn]] void throw_bad_offset(int64_t position, int64_t offset, int64_t ids,
                                   const char* note = "");
// The runtime raises this as FloatingPointError.
[[noreturn]] void throw_non_finite(const std::string& table, int64_t id, const char* note = "");

}  // namespace tbegen
