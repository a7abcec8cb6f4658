// The first pass of the gradients' norms: a term for each summed row. It reads no table.
#pragma once

#include "cuda/norm.cuh"
#include "cuda/runs.cuh"

namespace tbegen::cuda {

// A term's place is its row's among the sorted ids, whatever the order of the work lists.
template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, blocks_with_registers(96))
    measure_rows(const __grid_constant__ UpdateArgs args, double order, double* terms) {
  const Norm norm{order};
  each_run<Config, Widths>(args, [&](auto width, const Run run) {
    using W = decltype(width);
    double term = 0;
#pragma unroll 1
    for (int column = W::column(0); column < W::kDim; column += W::kLanes * W::kVector) {
      const Floats<W::kVector> total = total_of<Config, W>(args, run, column);
#pragma unroll
      for (const float x : total.at) term = norm(term, norm.term(x));
    }
    term = W::across_group(norm, term);
    if (W::lane() == 0) terms[run.first] = term;
  });
}

}  // namespace tbegen::cuda
