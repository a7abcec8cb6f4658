// The CPU kernels' constants that `tbegen tune` may override. None changes a result.
#pragma once

namespace tbegen::cpu {

struct DefaultTuning {
  // The cache that rows are prefetched into: 1 or 2.
  static constexpr int kLookupPrefetchLevel = 2;
  static constexpr int kUpdatePrefetchLevel = 2;
  // How far prefetching runs ahead of the arithmetic, in cache lines.
  static constexpr int kLookupPrefetchLines = 128;
  static constexpr int kUpdatePrefetchLines = 64;
};

}  // namespace tbegen::cpu
