// Turns tables and batches into what kernels read.
#pragma once

#include "cuda/launch.h"

namespace tbegen::cuda {

// Uploads the descriptors to memory from `context.allocate`. They serve every batch size.
Descriptors describe_tables(const Context&, const std::vector<Table>&,
                            const std::vector<int>& feature_tables);

// These upload nothing, unless a batch has its own layout.
BatchArgs describe_batch(const Context&, const Batch&);
std::vector<BatchArgs> describe_batches(const Context&, const std::vector<Batch>&);

}  // namespace tbegen::cuda
