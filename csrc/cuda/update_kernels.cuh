// The CUDA update: sums each planned run's gradient, and runs the optimizer on its row.
#pragma once

#include <algorithm>

#include "cuda/row.cuh"

namespace tbegen::cuda {

TBEGEN_INLINE double value_of(const Hyperparameter& given) {
  if (!given.data) return given.value;
  switch (given.dtype) {
    case Dtype::kFloat64:
      return *static_cast<const double*>(given.data);
    case Dtype::kFloat16:
      return Pack<Float16, 1>::load<Access::kReadOnly>(static_cast<const Float16*>(given.data))[0];
    case Dtype::kBFloat16:
      return Pack<BFloat16, 1>::load<Access::kReadOnly>(
          static_cast<const BFloat16*>(given.data))[0];
    default:
      return *static_cast<const float*>(given.data);
  }
}

// One thread. It reads the step and hyperparameters on the device, so a replayed graph sees new
// ones.
template <class Optimizer>
__global__ void begin_step(const __grid_constant__ BeginStepArgs args) {
  if (args.state->dropped) return;
  Clock clock = args.clock;
  clock.advance();
  args.state->key = rounding::step_key(clock.seed, clock.step);
  double values[Optimizer::kHyperparameters + 1] = {};
  unrolled<Optimizer::kHyperparameters>(
      [&](auto i) { values[i] = value_of(args.hyperparameters[i]); });
  *static_cast<typename Optimizer::Scalars*>(args.scalars) =
      Optimizer::hoist(values, double(clock.step));
}

// How many registers a lane's share of a row may take, if the kernel is to fit in 64.
constexpr int kLightRow = 16;

// 16-bit weights with float32 state are heavy at 16 bytes of weight a lane, so the update spreads
// them over twice the lookup's lanes where a warp has them.
template <class Config, class W>
using UpdateWidth =
    std::conditional_t<(Row<Config, W>::kWords > kLightRow && W::kVector == 8 && W::kLanes < kWarp),
                       Width<W::kDim, 4, 2 * W::kLanes, true>, W>;

template <class Config, class... W>
WidthList<UpdateWidth<Config, W>...> update_widths(WidthList<W...>);

// The least that a width needs: for its share of a row, or for its passes over a wide one.
template <class Config, class W>
constexpr int registers_to_update() {
  constexpr int kWords = Row<Config, W>::kWords;
  if (kWords > kLightRow) return kWords > 2 * kLightRow ? 255 : 128;
  return W::kInRegisters ? 0 : 80;
}

template <class Config, class... W>
constexpr int update_registers(WidthList<W...>) {
  return std::max({Config::CudaTuning::kUpdateRegisters, registers_to_update<Config, W>()...});
}

template <class Config, class Widths>
constexpr int kUpdateBlocks = blocks_with_registers(update_registers<Config>(Widths{}));

// Deals runs to lane groups. `width` is that of the run with this lane's number, or -1 for none.
template <class Config, class Widths>
TBEGEN_INLINE void update_runs(const UpdateArgs& args, const Run* runs, int width,
                               const typename Config::Optimizer::Scalars& scalars) {
  // They nearly always have one width. Where tables meet, they are taken a width at a time.
  for (unsigned left = __ballot_sync(kWholeWarp, width >= 0); left;) {
    const int begin = __ffs(left) - 1;
    const int chosen = __shfl_sync(kWholeWarp, width, begin);
    const unsigned others = __ballot_sync(kWholeWarp, width != chosen) & ~first_lanes(begin);
    const int end = others ? __ffs(others) - 1 : kWarp;
    left &= ~first_lanes(end);
    Widths::choose(chosen, [&](auto width_type) {
      using W = decltype(width_type);
#pragma unroll 1
      for (int r = begin + W::group_in_warp(); r < end; r += W::kGroupsPerWarp) {
        const Run run = runs[r];
        Row<Config, W> row(args, run);
        Config::Optimizer::update(row, scalars);
      }
    });
    __syncwarp();  // before `runs` or the staging row is used again
  }
}

// How many short runs a lane group gets in one piece. More would leave warps idle at the end.
constexpr int kMostRounds = 8;

// As many blocks as fit on the device. Each warp takes piece after piece of work: a slice, or a few
// short runs for each of its lane groups. Slices come first, since the longest chains start there.
template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, kUpdateBlocks<Config, Widths>)
    update_rows(const __grid_constant__ UpdateArgs args) {
  using Scalars = typename Config::Optimizer::Scalars;
  __shared__ Scalars scalars;
  __shared__ Run block_runs[kWarpsPerBlock][kWarp];
  __shared__ Occurrences block_occurrences[kWarpsPerBlock];
  __shared__ int slices, short_runs, runs_in_piece, pieces;  // not to take registers
  const int warps = gridDim.x * kWarpsPerBlock;
  if (threadIdx.x == 0) {
    const StepState state = *args.work.state;
    scalars = *static_cast<const Scalars*>(args.scalars);
    slices = state.slices;
    short_runs = state.runs;
    const int rounds = lesser(ceil_div(state.runs + 1, warps * args.groups), kMostRounds);
    runs_in_piece = lesser(rounds * args.groups, kWarp);
    pieces = state.dropped ? 0 : slices + ceil_div(short_runs, runs_in_piece);
  }
  __syncthreads();

  Run* const runs = block_runs[warp_in_block()];
  const auto width_of = [&](int table) {
    return args.frozen && args.frozen[table] ? -1 : args.tables[table].width;
  };
  for (int piece = int(warp_in_grid()); piece < pieces;) {
    int next = 0;  // asked for now, so that it has come when it is needed
    if (lane_in_warp() == 0 && pieces > warps) next = atomicAdd(&args.work.state->taken, 1);
    int width = -1;
    if (piece < slices) {
      const Slice& slice = args.work.slices[piece];
      const int chosen = width_of(slice.table);
      if (chosen >= 0 &&
          sum_slice<Config, Widths>(args, slice, chosen, block_occurrences[warp_in_block()]) &&
          lane_in_warp() == 0) {
        runs[0] = {slice.row, uint32_t(slice.table), 0, 0, 0};
        width = chosen;
      }
    } else if (const int r = (piece - slices) * runs_in_piece + lane_in_warp();
               lane_in_warp() < runs_in_piece && r < short_runs) {
      const Run run = runs[lane_in_warp()] = args.work.runs[r];
      width = width_of(run.table);
    }
    __syncwarp();
    update_runs<Config, Widths>(args, runs, width, scalars);
    piece = warps + __shfl_sync(kWholeWarp, next, 0);
  }
}

}  // namespace tbegen::cuda
