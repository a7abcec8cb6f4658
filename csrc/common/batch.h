// A lookup's arguments as plain memory, and the errors that they can cause.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/types.h"

namespace tbegen {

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
  bool has_variable_size = false;  // or else each feature is one segment, and all are equally long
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

// One optimizer step on the summed gradient of its batches.
struct Step {
  std::vector<Batch> batches;
  std::vector<Hyperparameter> hyperparameters;
  std::vector<bool> frozen;  // by table
  Clock clock;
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

}  // namespace tbegen
