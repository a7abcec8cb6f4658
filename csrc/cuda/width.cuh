// A row's width as a type, and the choice among a library's widths inside a kernel.
#pragma once

#include "cuda/warp.cuh"

namespace tbegen::cuda {

template <int Dim, int Vector, int Lanes, bool InRegisters, class RowFormat = void>
struct Width {
  using Format = RowFormat;  // void in a library of float tables
  static constexpr int kDim = Dim;
  static constexpr int kVector = Vector;
  static constexpr int kLanes = Lanes;
  static constexpr int kTiles = ceil_div(Dim, Vector* Lanes);
  static constexpr int kGroupsPerWarp = kWarp / Lanes;
  static constexpr bool kInRegisters = InRegisters;

  static TBEGEN_INLINE int lane() { return lane_in_warp() % Lanes; }
  static TBEGEN_INLINE int group_in_warp() { return lane_in_warp() / Lanes; }
  // This lane's first column in a tile. In the last tile it may lie past the row.
  static TBEGEN_INLINE int column(int tile) { return (tile * Lanes + lane()) * Vector; }
  static TBEGEN_INLINE bool holds(int column) {
    return Dim % (Vector * Lanes) == 0 || column < Dim;
  }

  static TBEGEN_INLINE unsigned group_mask() {
    return (0xFFFFFFFFu >> (kWarp - Lanes)) << (group_in_warp() * Lanes);
  }

  // Every lane of the group gets the same result.
  template <class Op, class T>
  static TBEGEN_INLINE T across_group(Op op, T x) {
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
      x = op(x, __shfl_xor_sync(group_mask(), x, distance));
    }
    return x;
  }

  static TBEGEN_INLINE bool any_in_group(bool x) {
    return Lanes == 1 ? x : __any_sync(group_mask(), x);
  }
};

template <class... Widths>
struct WidthList {
  static constexpr WidthInfo kInfo[] = {{Widths::kVector, Widths::kLanes, Widths::kTiles}...};

  // Calls f(width, its number) for each.
  template <class F>
  static TBEGEN_INLINE void each(F&& f) {
    int number = 0;
    (f(Widths{}, number++), ...);
  }

  template <class F>
  static TBEGEN_INLINE void choose(int chosen, F&& f) {
    each([&](auto width, int number) {
      if (sizeof...(Widths) == 1 || number == chosen) f(width);
    });
  }
};

}  // namespace tbegen::cuda
