// Large CPU tensors whose memory is reused. malloc often hands such a block back to the system
// between steps, and the page faults then cost as much as the lookup that fills it.
#pragma once

#include "torch/tensor.h"

namespace tbegen {

// Null where recycling would not pay, and under torch 2.10, which has no way to do it.
AtenTensorHandle allocate_recycled(const Shape& shape, const Shape& strides, int32_t dtype_code,
                                   size_t bytes);

}  // namespace tbegen
