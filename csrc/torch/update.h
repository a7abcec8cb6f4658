// Turns an op's lookups and their gradients into an Update.
#pragma once

#include "torch/backend.h"

namespace tbegen {

using OptionalTensor = std::optional<Tensor>;
template <class T>
using OptionalList = std::optional<std::vector<T>>;

// The optional lists have an entry for each lookup. Converting a list takes microseconds, so the
// common call leaves them out.
struct LookupLists {
  Tensors tensors;  // each lookup's gradient, indices and offsets in turn
  OptionalList<OptionalTensor> sample_weights;
  OptionalList<Numbers> batch_sizes;
  OptionalList<Numbers> features;
  OptionalList<OptionalTensor> winners;
  OptionalList<int64_t> tickets;
};

Update start_update(std::shared_ptr<const TableSet>, const std::vector<double>& hyperparameters);

// Call once. For max pooling without `winners`, this looks a batch up again to find them.
void add_batches(Update&, Channel&, const LookupLists&);

void set_scaling(Update&, const Channel&, const OptionalTensor& scales, const OptionalTensor& skip);
void read_on_device(Update&, const std::vector<OptionalTensor>& hyperparameters);

}  // namespace tbegen
