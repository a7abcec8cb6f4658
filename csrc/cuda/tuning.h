// The CUDA kernels' constants that `tbegen tune` may override. None changes a result.
#pragma once

namespace tbegen::cuda {

struct DefaultTuning {
  // The rows that a lane group has in flight: 2, 4 or 8.
  static constexpr int kLookupRows = 4;
  static constexpr int kUpdateRows = 4;
  // The most registers for a thread: 32, 40, 48, 64, 80, 96 or 128. Widths and optimizers that
  // need more get more.
  static constexpr int kLookupRegisters = 64;
  static constexpr int kUpdateRegisters = 64;
  // A warp of the lookup takes as many bags as hold about this many ids: 32, 64, 128 or 256.
  static constexpr int kIdsForWarp = 128;
};

}  // namespace tbegen::cuda
