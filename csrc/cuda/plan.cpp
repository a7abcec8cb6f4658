#include "cuda/plan.h"

#include "cuda/sort.h"

namespace tbegen::cuda {

Plan::Plan(const Context& context, const std::vector<BatchArgs>& batches)
    : descriptors_(context.descriptors),
      is_scaled_(context.library.pooling == Pooling::kMean ||
                 context.library.pooling == Pooling::kMax) {
  for (const BatchArgs& batch : batches) {
    entries_.count += batch.ids;
    is_scaled_ |= batch.sample_weights != nullptr;
  }
  entries_.no_key = descriptors_.keys;
  entries_.keys.wide = sorted_keys_.wide = entries_.no_key > UINT32_MAX;
  if (count()) check(sort_entries(nullptr, sort_scratch_bytes_, context.stream), "size the sort");
}

void Plan::place(Carver& carver) {
  const size_t ids = count();
  work_.state = carver.take<StepState>(1);
  for (Keys* keys : {&entries_.keys, &sorted_keys_}) {
    keys->data = carver.take<uint32_t>(ids << keys->wide);
  }
  entries_.payloads = carver.take<uint32_t>(ids);
  work_.sources = carver.take<uint32_t>(ids);
  if (is_scaled_) {
    entries_.scaled = carver.take<ScaledSource>(ids);
    work_.scales = carver.take<float>(ids);
  }
  // The sort has finished with its scratch before the first run is written.
  const size_t run_bytes = std::min<uint64_t>(ids, entries_.no_key) * sizeof(Run);
  sort_scratch_ = carver.take<char>(std::max(sort_scratch_bytes_, run_bytes));
  work_.runs = static_cast<Run*>(sort_scratch_);
  work_.slices = carver.take<Slice>(ids / kShortRun);
  work_.arrivals = carver.take<int>(ids / kSlice + 1);
}

void Plan::list(const Context& context, const Listing& listing) const {
  check(cudaMemsetAsync(work_.state, 0, sizeof(StepState), context.stream), "begin a plan");
  FaultSink sink = context.sink;
  sink.dropped = &work_.state->dropped;
  if (listing.was_checked) sink.faults = &work_.state->unreported, sink.host_flag = sink.dropped;
  std::vector<Collected> collected;
  int first_entry = 0;
  for (const BatchArgs& batch : listing.batches) {
    collected.push_back({batch, first_entry, listing.starts[collected.size()]});
    collected.back().batch.sink = sink;
    first_entry += batch.ids;
  }
  launch_collect(context, collected, entries_);
}

void Plan::sort(cudaStream_t stream) const {
  if (count() == 0) return;
  size_t scratch_bytes = sort_scratch_bytes_;
  check(sort_entries(sort_scratch_, scratch_bytes, stream), "sort ids");
  launch_find_runs(stream, descriptors_, entries_, sorted_keys_, work_);
}

cudaError_t Plan::sort_entries(void* scratch, size_t& scratch_bytes, cudaStream_t stream) const {
  const auto sort_as = [&](auto key) {
    using Key = decltype(key);
    return sort_pairs(scratch, scratch_bytes, static_cast<const Key*>(entries_.keys.data),
                      static_cast<Key*>(sorted_keys_.data), entries_.payloads, work_.sources,
                      count(), std::max(1, bit_width(entries_.no_key)), stream);
  };
  return sorted_keys_.wide ? sort_as(uint64_t{}) : sort_as(uint32_t{});
}

}  // namespace tbegen::cuda
