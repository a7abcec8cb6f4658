#include "cuda/collect.h"

#include "cuda/batch.cuh"

namespace tbegen::cuda {
namespace {

TBEGEN_INLINE void record(const BatchArgs& args, const Feature& feature,
                          const CollectTarget& target, int position, int64_t grad_offset,
                          float scale) {
  const int64_t id = args.indices[position];
  judge_id(args, feature, position, id, nullptr);
  const bool counts = row_of(feature, id) != kNoRow && feature.first_key != kFrozen;
  target.keys.set(target.first_entry + position, counts ? feature.first_key + id : target.no_key);
  target.occurrences[target.first_entry + position] = {uint32_t(target.grad_offset + grad_offset),
                                                       scale};
}

// A group of `lanes` lanes takes one bag.
__global__ void __launch_bounds__(kBlock, 1)
    collect_bags(const __grid_constant__ BatchArgs args, CollectTarget target, int lanes,
                 bool mean) {
  const Feature& feature = feature_of_block(args);
  const int64_t bag =
      int64_t(blockIdx.x - feature.first_block) * (kBlock / lanes) + threadIdx.x / lanes;
  const Range ids = bag < feature.bags ? ids_of_bag(args, feature, int(bag)) : Range{0, 0};
  const int first = ids.begin + threadIdx.x % lanes;
  float share = 1.f;
  if (mean) {
    int count = 0;
    for (int i = first; i < ids.end; i += lanes)
      count += row_of(feature, args.indices[i]) != kNoRow;
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      count += __shfl_xor_sync(kWholeWarp, count, distance);
    }
    if (count) share /= count;
  }
  for (int i = first; i < ids.end; i += lanes) {
    record(args, feature, target, i, feature.value_offset + bag * feature.value_stride,
           args.sample_weights ? args.sample_weights[i] * share : share);
  }
  check_offsets(args);
}

__global__ void __launch_bounds__(kBlock, 1)
    collect_ids(const __grid_constant__ BatchArgs args, CollectTarget target, int dim) {
  int position;
  if (const Feature* feature = locate_id(args, position)) {
    record(args, *feature, target, position, int64_t(position) * dim, 1.f);
  }
  check_offsets(args);
}

constexpr int kUploadWords = 500;

struct Words {
  uint64_t at[kUploadWords];
};

__global__ void write_words(const __grid_constant__ Words words, uint64_t* to) {
  to[threadIdx.x] = words.at[threadIdx.x];
}

}  // namespace

void launch_collect(const Context& context, const Batch& batch,
                    const std::vector<uint64_t>& first_keys, const CollectTarget& target) {
  const int64_t usual_bag = batch.ids / std::max<int64_t>(batch.bags, 1);
  const int lanes = 1 << std::clamp(bit_width(usual_bag) - 1, 0, 5);
  const auto threads_for = [&](const Segment& segment, const Table&) {
    return segment.bags * lanes;
  };
  each_launch(context, batch, threads_for, [&](BatchArgs& args, Grid grid) {
    for (int f = 0; f < args.feature_count; ++f) {
      args.features[f].first_key = first_keys[args.features[f].table];
    }
    const Pooling pooling = context.library.pooling;
    if (pooling == Pooling::kNone) {
      launch("list ids", collect_ids, grid, context.stream, args, target, context.tables[0].dim);
    } else {
      launch("list ids", collect_bags, grid, context.stream, args, target, lanes,
             pooling == Pooling::kMean);
    }
  });
}

void upload(cudaStream_t stream, void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes / 8; done += kUploadWords) {
    const size_t count = std::min<size_t>(kUploadWords, bytes / 8 - done);
    Words words{};
    memcpy(words.at, static_cast<const char*>(from) + done * 8, count * 8);
    launch("describe the tables", write_words, {1, int(count)}, stream, words,
           static_cast<uint64_t*>(to) + done);
  }
}

}  // namespace tbegen::cuda
