// The CUDA update: finds each row's run in the sorted ids, sums it, and runs the optimizer.
#pragma once

#include "cuda/row.cuh"

namespace tbegen::cuda {

TBEGEN_INLINE double value_of(const Hyperparameter& given) {
  if (!given.data) return given.value;
  switch (given.dtype) {
    case Dtype::kFloat64:
      return *static_cast<const double*>(given.data);
    case Dtype::kFloat16:
      return Pack<Float16, 1>::load<true>(static_cast<const Float16*>(given.data))[0];
    case Dtype::kBFloat16:
      return Pack<BFloat16, 1>::load<true>(static_cast<const BFloat16*>(given.data))[0];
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

// Each lane looks at one sorted entry from `first` on. Returns whether a run starts there, and
// within the tile; if so, fills `run`. The whole warp calls this.
TBEGEN_INLINE bool find_run(const UpdateArgs& args, int first, Run& run) {
  const auto key_at = [&](int i) { return i < args.count ? args.keys[i] : args.no_key; };
  const int lane = threadIdx.x % kWarp;
  const int i = first + lane;
  const uint64_t key = key_at(i);
  const bool is_boundary = i == 0 || key_at(i - 1) != key;
  const bool starts_run = is_boundary && lane < args.tile && key != args.no_key;
  const unsigned later_boundaries = __ballot_sync(kWholeWarp, is_boundary) >> lane >> 1;
  int end = i + __ffs(later_boundaries);

  if (__any_sync(kWholeWarp, starts_run && !later_boundaries)) {  // the last run may go on
    const uint64_t last_key = key_at(first + kWarp - 1);
    const auto has_ended = [&](int at) { return key_at(at) != last_key; };
    int last_end = first_passed(first + kWarp, first + 2 * kWarp, has_ended);  // usually enough
    if (last_end == first + 2 * kWarp) last_end = first_passed(last_end, args.count, has_ended);
    if (!later_boundaries) end = last_end;
  }
  if (starts_run) {
    const int table = table_of_key(args, key);
    run = {table, uint32_t(key - args.tables[table].first_key), {i, end}};
  }
  return starts_run;
}

// A warp takes the runs that start in its tile of sorted entries, and deals them to lane groups.
template <class Config, class Widths>
__global__ void __launch_bounds__(kBlock, 1) update_rows(const __grid_constant__ UpdateArgs args) {
  using Optimizer = typename Config::Optimizer;
  __shared__ Run block_runs[kWarpsPerBlock][kWarp];
  if (args.step->dropped) return;
  Run* const runs = block_runs[threadIdx.x / kWarp];
  const auto scalars = *static_cast<const typename Optimizer::Scalars*>(args.scalars);
  const int64_t stride = int64_t(gridDim.x) * kWarpsPerBlock * args.tile;

  for (int64_t first = thread_in_grid() / kWarp * args.tile; first < args.count; first += stride) {
    Run run{};
    const bool found = find_run(args, int(first), run);
    const unsigned finders = __ballot_sync(kWholeWarp, found);
    const auto rank_of = [&](int lane) { return __popc(finders & ((1u << lane) - 1)); };
    const int width = found ? args.tables[run.table].width : -1;
    if (found) runs[rank_of(threadIdx.x % kWarp)] = run;
    __syncwarp();

    // A tile nearly always has one width. Where tables meet, it is taken a width at a time.
    for (unsigned left = finders; left;) {
      const int leader = __ffs(left) - 1;
      const int chosen = __shfl_sync(kWholeWarp, width, leader);
      const unsigned others = left & __ballot_sync(kWholeWarp, width != chosen);
      const unsigned taken = others ? left & ((others & -others) - 1) : left;
      left ^= taken;
      const int begin = rank_of(leader), end = begin + __popc(taken);
      Widths::choose(chosen, [&](auto width_type) {
        using W = decltype(width_type);
        for (int r = begin + W::group_in_warp(); r < end; r += W::kGroupsPerWarp) {
          Row<Config, W> row(args, runs[r]);
          Optimizer::update(row, scalars);
        }
      });
      __syncwarp();  // before `runs` or the staging row is used again
    }
  }
}

}  // namespace tbegen::cuda
