#include "cuda/norm.cuh"
#include "cuda/norms.h"
#include "cuda/warp.cuh"

namespace tbegen::cuda {
namespace {

constexpr int kChunk = 1024;

// The whole warp calls this, and every lane gets the result.
TBEGEN_INLINE double join(Norm norm, const double* terms, int begin, int end) {
  double total = 0;
#pragma unroll 8
  for (int i = begin + lane_in_warp(); i < end; i += kWarp) total = norm(total, terms[i]);
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) {
    total = norm(total, __shfl_xor_sync(kWholeWarp, total, distance));
  }
  return total;
}

// A warp for each whole chunk, so that one large table keeps the device busy.
__global__ void __launch_bounds__(kBlock, 1)
    join_chunks(Norm norm, const double* terms, int count, double* chunks) {
  const int chunk = int(warp_in_grid());
  if (chunk >= count / kChunk) return;
  const double total = join(norm, terms, chunk * kChunk, (chunk + 1) * kChunk);
  if (lane_in_warp() == 0) chunks[chunk] = total;
}

// A warp for each table: the chunks that are all its own, and its terms on either side of them.
// A dropped plan's keys are in no order that matters, since all its terms are zeros.
__global__ void __launch_bounds__(kBlock, 1)
    join_tables(Norm norm, const double* terms, int count, const double* chunks, Keys sorted,
                const DeviceTable* tables, int table_count, float* result) {
  if (warp_in_grid() >= table_count) return;
  const DeviceTable& table = tables[warp_in_grid()];
  const auto place_of = [&](int low, uint64_t key) {
    return first_passed(low, count, [&](int at) { return sorted[at] >= key; });
  };
  const int begin = place_of(0, table.first_key);
  const int end = place_of(begin, table.first_key + table.rows);
  const int first = ceil_div(begin, kChunk), last = greater(end / kChunk, first);
  double total = join(norm, terms, begin, lesser(first * kChunk, end));
  total = norm(total, join(norm, chunks, first, last));
  total = norm(total, join(norm, terms, last * kChunk, end));
  if (lane_in_warp() == 0) result[warp_in_grid()] = norm.root(total);
}

}  // namespace

void launch_join_terms(const Context& context, const Plan& plan, const double* terms, double order,
                       float* result) {
  const Descriptors& descriptors = context.descriptors;
  const int whole = plan.count() / kChunk;
  double* const chunks = static_cast<double*>(context.allocate(whole * sizeof(double)));
  if (whole) {
    launch("add norms up", join_chunks, grid_of_warps(whole), context.stream, Norm{order}, terms,
           plan.count(), chunks);
  }
  launch("add norms up", join_tables, grid_of_warps(descriptors.table_count), context.stream,
         Norm{order}, terms, plan.count(), chunks, plan.sorted_keys(), descriptors.tables,
         descriptors.table_count, result);
}

}  // namespace tbegen::cuda
