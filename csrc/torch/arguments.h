// Checks the ops' tensors and turns them into plain memory. The values of ids and offsets are
// left to the kernels.
#pragma once

#include "common/batch.h"
#include "common/library.h"
#include "torch/tensor.h"

namespace tbegen {

using Tensors = std::vector<Tensor>;
using Numbers = std::vector<int64_t>;

// For a library with row formats, whose weights are uint8 of shape [rows, bytes].
struct EncodingArguments {
  std::vector<std::string> formats;
  Numbers dims;
  Tensors remappings;  // int32; an empty one leaves its table's ids as they are
  bool allow_pruned_ids = false;
};

// Empty lists mean the defaults.
struct TableArguments {
  Tensors weights;
  std::optional<Tensors> state;  // absent for a lookup alone
  Numbers feature_table_map;
  Numbers padding_idx;  // -1 for none
  Tensors row_keys;     // beside first_ids, an empty one leaves its table to those
  Numbers first_ids;
  std::vector<std::string> names;
  EncodingArguments encoding = {};
  Tensors steps = {};  // 0-d int64, for each TableClock
  bool counts_frozen = false;
};

// Checked tables, and the tensors that keep their memory alive.
struct TableSet {
  TableSet(const Library&, TableArguments);
  // Tables without memory, for the norms of their gradients.
  TableSet(const Library&, Device, const Numbers& rows, const Numbers& dims,
           const Numbers& padding);

  // False if a tensor's memory has moved, as in share_memory_(), or a table was reshaped.
  bool is_current() const;

  const Library& library;
  const TableArguments arguments;
  std::vector<Table> tables;
  std::vector<int> feature_tables;
  Device device;
};

struct BatchArguments {
  Tensor indices;
  Tensor offsets;
  std::optional<Tensor> sample_weights;
  Numbers batch_sizes;  // for each feature, each rank's; empty if all are equal
  int64_t ticket = 0;
  // If not the tables' own: each feature's table, or minus its width to leave it out.
  Numbers features = {};
};

// Which tensors a call must not share with its caller, who may reuse them while it still runs.
struct Copies {
  bool ids = false;
  bool gradient = false;  // with its winners and scales
};

// A checked batch, and the tensors that keep its memory alive.
struct Lookup {
  Lookup(const TableSet&, const BatchArguments&, Copies = {});

  Tensor allocate_output(const TableSet&);
  Tensor allocate_winners(const TableSet&);
  void set_winners(const TableSet&, const Tensor&, Copies);
  void set_gradient(const TableSet&, const Tensor& grad, Copies = {});

  Batch batch{};
  Shape output_shape;
  Tensors tensors;

 private:
  void* hold(const char* name, const Tensor&, Device, bool copy);
  void lay_out(const TableSet&, const Numbers& batch_sizes, const Numbers& own_features);
};

}  // namespace tbegen
