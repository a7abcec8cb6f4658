// The ops of the dense cache. Their caller holds a lock, so that a turn and the kernels that use
// its slots are issued together.
#include "cache/dense.h"
#include "cache/torch/ops.h"
#include "cache/torch/pinning.h"
#include "cache/torch/slots.h"
#include "torch/cuda_faults.h"
#include "torch/texts.h"

namespace tbegen::cache {
namespace {

// In place of a pool's number.
constexpr int64_t kOnDevice = -1, kOnHost = -2;

struct DenseCache {
  DenseCache(Call& call, std::vector<std::string> names)
      : device(call.device), faults(call.device, call.stream, std::move(names)) {}

  ~DenseCache() {
    const auto guard = platform::use_device(device);
    cudaDeviceSynchronize();
  }

  const Device device;
  FaultLog faults;
  std::vector<Pinned> pinned;
  std::optional<Slots> slots;
  DenseIndex index{};
  int64_t table_count = 0;
  const Feature* features = nullptr;
  int feature_count = 0;
};

using Caches = Handles<DenseCache>;

void refuse_capture(const Call& call, const char* what) {
  if (!call.is_capturing) return;
  throw std::runtime_error(message(what, " waits for the device, so it cannot be captured in a ",
                                   "CUDA graph; do it outside the capture"));
}

std::vector<Feature> features_of(const DenseCache& cache, const Numbers& tables) {
  std::vector<Feature> features;
  for (const int64_t table : tables) {
    if (table >= cache.table_count) refuse("there is no table ", table);
    features.push_back({table < 0 ? kNoTable : int(table), int(features.size())});
  }
  if (features.empty()) refuse("a batch needs a feature");
  return features;
}

// `hosts` has the weight and then the states of each table that is not on the device. Returns the
// handle, and then the address at which kernels reach each of those.
Numbers open_cache(Tensor on_device, Tensors hosts, Tensors fields, Tensors keys,
                   Numbers queue_lengths, Numbers pools, Numbers rows, Numbers padding,
                   Numbers first_ids, Numbers features, std::vector<StringHandle> names,
                   int64_t field_count, bool skips_bad_ids) {
  Call call(device_of(on_device));
  const size_t count = names.size();
  const auto cache = std::make_shared<DenseCache>(call, take_texts(names));
  for (const Numbers* numbers : {&pools, &rows, &padding, &first_ids}) {
    if (numbers->size() != count) refuse("each list needs an entry for each table");
  }
  Numbers result{0};
  for (const Tensor& host : hosts) {
    result.push_back(int64_t(cache->pinned.emplace_back(host).on_device()));
  }
  Slots& slots = cache->slots.emplace(call, std::move(fields), std::move(keys), queue_lengths);

  size_t words = 0;
  for (size_t t = 0; t < count; ++t) words += pools[t] >= 0 ? rows[t] : 0;
  auto* next_word = static_cast<uint32_t*>(slots.keep(call, words * sizeof(uint32_t), 0xFF));
  std::vector<DenseTable> tables;
  std::vector<Records> records(count);
  for (size_t t = 0, host = 0; t < count; host += pools[t++] == kOnDevice ? 0 : field_count) {
    tables.push_back({next_word, first_ids[t], uint32_t(rows[t]), uint32_t(padding[t]),
                      int(std::max(pools[t], kOnDevice)), pools[t] != kOnHost});
    if (pools[t] < 0) continue;
    next_word += rows[t];
    const Pool& pool = slots.described().at(pools[t]);
    for (int f = 0; f < pool.fields; ++f) {
      const Tensor& given = hosts.at(host + f);
      if (given.numel() * int64_t(given.element_size()) != rows[t] * pool.bytes[f]) {
        refuse("a tensor of a cached table is now ", summary_of(given), "; to resize or cast a ",
               "table, build a new module");
      }
      records[t].fields[f] = cache->pinned[host + f].on_device();
      records[t].strides[f] = pool.bytes[f];
    }
  }
  cache->table_count = count;
  cache->features = slots.keep(call, features_of(*cache, features));
  cache->feature_count = int(features.size());
  cache->index = {slots.pools(),
                  slots.keep(call, tables),
                  slots.keep(call, records),
                  static_cast<uint32_t*>(slots.keep(call, slots.pools().count * sizeof(uint32_t))),
                  cache->faults.sink(),
                  skips_bad_ids};
  check(cudaStreamSynchronize(call.stream), "set the cache up");  // for other streams
  result[0] = Caches::add(cache);
  return result;
}

// Whether an error waits, which graph is being captured, if any, and the current stream.
Numbers status(int64_t handle) {
  const auto cache = Caches::get(handle);
  const Call call(cache->device);
  return {cache->faults.has_fault(), int64_t(call.capture), int64_t(call.stream)};
}

IdArray ids_of(Call& call, const char* name, const Tensor& tensor) {
  const Dtype dtype = dtype_of(tensor);
  if ((dtype != Dtype::kInt32 && dtype != Dtype::kInt64) || tensor.numel() > kMaxIds ||
      !(device_of(tensor) == call.device)) {
    refuse(name, " is ", summary_of(tensor), "; pass at most ", kMaxIds, " int32 or int64 on ",
           name_of(call.device));
  }
  if (!storage_covers(tensor)) refuse("the storage of ", name, " has been freed");
  call.tensors.push_back(tensor.is_contiguous() ? tensor : contiguous_copy(tensor));
  return {call.tensors.back().data_ptr(), dtype == Dtype::kInt64};
}

// `tables` and `first_bags` have an entry for each feature, or none for the cache's own features
// with equal batch sizes.
DenseBatch describe(Call& call, const DenseCache& cache, const Tensor& indices,
                    const Tensor& offsets, const Numbers& tables, const Numbers& first_bags) {
  DenseBatch batch{ids_of(call, "indices", indices),
                   ids_of(call, "offsets", offsets),
                   int(indices.numel()),
                   int(offsets.numel() - 1),
                   cache.features,
                   cache.feature_count,
                   1};
  if (batch.bags < 0) refuse("offsets is empty; its last entry must be the number of ids");
  if (tables.empty()) {
    batch.bag_scale = batch.bags / batch.feature_count;
    return batch;
  }
  std::vector<Feature> features = features_of(cache, tables);
  for (size_t f = 0; f < features.size(); ++f) {
    if (uint64_t(first_bags.at(f)) > uint64_t(batch.bags)) refuse("offsets is too short");
    features[f].first_bag = int(first_bags[f]);
  }
  void* const memory = call.allocate(features.size() * sizeof(Feature));
  upload(call.stream, memory, features.data(), features.size() * sizeof(Feature));
  batch.features = static_cast<const Feature*>(memory);
  batch.feature_count = int(features.size());
  return batch;
}

Translation translation_in(const Tensor& slots, const Tensor& tables, const Tensor& refused) {
  if (dtype_of(slots) != Dtype::kInt64 || dtype_of(tables) != Dtype::kInt32 ||
      dtype_of(refused) != Dtype::kFloat32 || slots.numel() != tables.numel() || !refused.numel()) {
    refuse("pass the tensors that dense_translate gave");
  }
  return {static_cast<int64_t*>(slots.data_ptr()), static_cast<int32_t*>(tables.data_ptr()),
          static_cast<float*>(refused.data_ptr()), int(slots.numel())};
}

// `batches` has each one's indices and offsets. Returns the tensors of a Translation.
std::tuple<Tensor, Tensor, Tensor> translate_batches(int64_t handle, Tensors batches,
                                                     std::vector<Numbers> tables,
                                                     std::vector<Numbers> first_bags,
                                                     int64_t purpose, bool is_silent) {
  const auto cache = Caches::get(handle);
  Slots& slots = *cache->slots;
  Call call(cache->device);
  std::vector<DenseBatch> described;
  int64_t entries = 0;
  for (size_t b = 0; b < batches.size() / 2; entries += described[b++].ids) {
    described.push_back(
        describe(call, *cache, batches[2 * b], batches[2 * b + 1], tables.at(b), first_bags.at(b)));
  }
  if (entries > kMaxIds) refuse("one step may have ", kMaxIds, " ids or bags at most");
  const std::tuple result{allocate({entries}, Dtype::kInt64, call.device),
                          allocate({entries}, Dtype::kInt32, call.device),
                          allocate({1}, Dtype::kFloat32, call.device)};
  DenseIndex index = cache->index;
  index.is_silent = is_silent;
  const bool is_prefetch = Purpose(purpose) == Purpose::kPrefetch;
  slots.enter(call, !is_prefetch);
  const Moves moves =
      translate(call.stream, index, described, Purpose(purpose), std::apply(translation_in, result),
                [&](size_t bytes) { return call.allocate(bytes); });
  is_prefetch ? slots.move_aside(call, moves) : slots.move_now(call, moves);
  slots.leave(call);
  return result;
}

void mark(int64_t handle, Tensor slots, Tensor tables, Tensor refused, std::optional<Tensor> skip,
          Numbers frozen) {
  const auto cache = Caches::get(handle);
  Call call(cache->device);
  if (skip && (dtype_of(*skip) != Dtype::kFloat32 || skip->numel() != 1 ||
               !(device_of(*skip) == call.device))) {
    refuse("skip is ", summary_of(*skip), "; pass one float32 on the tables' device");
  }
  void* flags = nullptr;
  if (!frozen.empty()) {
    std::vector<uint8_t> is_frozen(cache->table_count);
    for (const int64_t table : frozen) is_frozen.at(table) = 1;
    flags = call.allocate(is_frozen.size());
    upload(call.stream, flags, is_frozen.data(), is_frozen.size());
  }
  cache->slots->enter(call, false);
  mark_dirty(call.stream, cache->index, translation_in(slots, tables, refused),
             skip ? static_cast<const float*>(skip->data_ptr()) : nullptr,
             static_cast<const uint8_t*>(flags));
  cache->slots->leave(call);
}

// Makes the host's tables current, and waits. Returns whether any row in them was out of date.
bool settle(int64_t handle, bool evicts) {
  const auto cache = Caches::get(handle);
  Slots& slots = *cache->slots;
  Call call(cache->device);
  refuse_capture(call, "reading a table in host memory");
  slots.enter(call, true);
  check(cudaDeviceSynchronize(), "finish its work");
  const Traffic before = slots.traffic(call);
  write_back(call.stream, cache->index, evicts, slots.blocks());
  return slots.traffic(call).bytes_to_host != before.bytes_to_host;
}

// Waits, and throws a bad id's error. Otherwise it returns, if a turn found no room, the slots that
// each pool needed: 0 for those that had enough.
Numbers wait_for(int64_t handle) {
  const auto cache = Caches::get(handle);
  Call call(cache->device);
  refuse_capture(call, "flush()");
  check(cudaDeviceSynchronize(), "finish its work");
  if (!cache->faults.has_fault()) return {};
  std::vector<uint32_t> needs(cache->index.pools.count);
  const size_t bytes = needs.size() * sizeof(uint32_t);
  download(call.stream, needs.data(), cache->index.needs, bytes);
  check(cudaMemsetAsync(cache->index.needs, 0, bytes, call.stream), "clear the error log");
  cache->faults.raise(call.stream);
  return {needs.begin(), needs.end()};
}

Numbers traffic(int64_t handle) {
  const auto cache = Caches::get(handle);
  Call call(cache->device);
  refuse_capture(call, "stats()");
  const Traffic counts = cache->slots->traffic(call);
  return {int64_t(counts.reads - counts.misses), int64_t(counts.misses),
          int64_t(counts.bytes_to_device), int64_t(counts.bytes_to_host)};
}

void close_cache(int64_t handle) { Caches::close(handle); }

const Ops ops{
    {"dense_open(Tensor on_device, Tensor[] hosts, Tensor[] fields, Tensor[] keys, "
     "int[] queue_lengths, int[] pools, int[] rows, int[] padding, int[] first_ids, "
     "int[] features, str[] names, int field_count, bool skips_bad_ids) -> int[]",
     TORCH_BOX(&open_cache)},
    {"dense_close(int handle) -> ()", TORCH_BOX(&close_cache)},
    {"dense_status(int handle) -> int[]", TORCH_BOX(&status)},
    {"dense_translate(int handle, Tensor[] batches, int[][] tables, int[][] first_bags, "
     "int purpose, bool is_silent) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&translate_batches)},
    {"dense_mark(int handle, Tensor slots, Tensor tables, Tensor refused, Tensor? skip, "
     "int[] frozen) -> ()",
     TORCH_BOX(&mark)},
    {"dense_settle(int handle, bool evicts) -> bool", TORCH_BOX(&settle)},
    {"dense_wait(int handle) -> int[]", TORCH_BOX(&wait_for)},
    {"dense_traffic(int handle) -> int[]", TORCH_BOX(&traffic)},
};

}  // namespace
}  // namespace tbegen::cache
