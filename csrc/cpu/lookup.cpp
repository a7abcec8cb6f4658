#include "cpu/lookup.h"

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace tbegen::cpu {
namespace {

using Kernel = int64_t (*WidthKernels::*)(const LookupArgs&);

// Work is counted in floats moved. Less than this does not pay for waking a thread.
constexpr int64_t kLeastWork = 48 << 10;
constexpr int kTasksPerThread = 16;
// An output of more floats than this leaves the cores' own caches before anything reads it.
constexpr int64_t kCachedValues = 1 << 20;

int64_t work_of(Span span, const Table& table) {
  return (span.ids() + span.bag_end - span.bag_begin) * (table.dim + 16);
}

int64_t run(const Context& context, const Batch& batch, Kernel kernel, float* result) {
  const std::vector<Span> whole = segment_spans(context, batch);
  const auto table_of = [&](size_t s) -> auto& { return context.tables[batch.segments[s].table]; };
  int64_t work = 0;
  for (size_t s = 0; s < whole.size(); ++s) work += work_of(whole[s], table_of(s));
  const int threads = int(std::clamp<int64_t>(work / kLeastWork, 1, available_threads()));
  const int64_t share = std::max(kLeastWork, work / (threads * kTasksPerThread));

  std::vector<Span> spans;
  std::vector<size_t> segments;
  for (size_t s = 0; s < whole.size(); ++s) {
    cut(context, batch, whole[s], work_of(whole[s], table_of(s)) / share, spans);
    segments.resize(spans.size(), s);
  }

  const bool pooled = context.library.pooling != Pooling::kNone;
  std::atomic<int64_t> skipped{0};
  std::atomic<bool> failed{false};
  const auto ends = stretch_ends(threads, spans.size(), [&](size_t task) {
    return cost(spans[task].ids(), whole[segments[task]].ids(), table_of(segments[task]));
  });
  each_task_in_stretches(ends, [&](size_t task, int) {
    const Span span = spans[task];
    const Segment& segment = batch.segments[segments[task]];
    const Table& table = context.tables[segment.table];
    const int64_t first_value =
        pooled ? segment.value_offset + (span.bag_begin - segment.first_bag) * segment.value_stride
               : span.id_begin * table.dim;
    void* values =
        static_cast<char*>(batch.values) + first_value * size_of(context.library.output_dtype);
    int32_t* const winners = batch.winners ? batch.winners + first_value : nullptr;
    const bool streamed =
        !result && batch.value_count > kCachedValues &&
        (uintptr_t(values) | (pooled ? segment.value_stride : 0) * sizeof(float)) % kCacheLine == 0;
    const int64_t outcome = (context.kernels.widths[table.width].*kernel)(
        {&table, batch.indices, batch.offsets, batch.sample_weights, span, values, winners,
         segment.value_stride, result, streamed});
    if (streamed) finish_streaming();
    if (outcome == kBadInput || (!pooled && !offsets_ascend(batch, span))) failed = true;
    if (outcome > 0) skipped += outcome;
  });
  if (failed) throw_first_fault(context, batch);
  return skipped;
}

}  // namespace

int64_t run_forward(const Context& context, const Batch& batch) {
  return run(context, batch, &WidthKernels::forward, nullptr);
}

void run_sample_weight_gradient(const Context& context, const Batch& batch, float* result) {
  run(context, batch, &WidthKernels::sample_weight_gradient, result);
}

}  // namespace tbegen::cpu
