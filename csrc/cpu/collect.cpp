#include "cpu/collect.h"

#include "cpu/simd.h"

namespace tbegen::cpu {
namespace {

template <class Value>
TBEGEN_INLINE void pack_row(const Value* from, float* to, int dim, float scale) {
  int column = 0;
  for (; column + kLanes <= dim; column += kLanes) {
    store<kLanes>(to + column, load<kLanes>(from + column) * scale);
  }
  for (; column < dim; ++column) to[column] = load<1>(from + column)[0] * scale;
}

template <class Value, bool Pooled>
int64_t collect_as(const Context& context, const CollectArgs args, Entry* const entries) {
  const Batch& batch = *args.batch;
  const Segment& segment = *args.segment;
  const Span span = args.span;
  const IdArray indices = batch.indices, offsets = batch.offsets;
  const Table& table = context.tables[segment.table];
  const uint64_t rows = table.rows, padding = table.padding;
  const int dim = table.dim;
  const bool mean = context.library.pooling == Pooling::kMean;

  // Without pooling, every id is a bag of its own.
  const int64_t first = Pooled ? span.bag_begin : span.id_begin;
  const int64_t last = Pooled ? span.bag_end : span.id_end;
  const int64_t stride = Pooled ? segment.value_stride : dim;
  const Value* grad =
      static_cast<const Value*>(batch.values) +
      (Pooled ? segment.value_offset + (first - segment.first_bag) * stride : first * stride);
  uint32_t count = 0, source = args.first_source;
  bool bad_id = false;
  for (int64_t bag = first, i = span.id_begin; bag < last; ++bag, ++source, grad += stride) {
    const int64_t end = Pooled ? offsets[bag + 1] : bag + 1;
    if (end < i || end > span.id_end) return kBadInput;
    const uint32_t count_before = count;
    for (; i < end; ++i) {
      const uint64_t id = indices[i];
      if (__builtin_expect(id >= rows || id == padding, 0)) {
        bad_id |= id >= rows;
      } else if (args.weighted) {
        const uint32_t slot = args.first_weighted + count;
        args.weighted[slot] = {source, batch.sample_weights ? batch.sample_weights[i] : 1.f};
        entries[count++] = {uint32_t(id), slot};
      } else {
        entries[count++] = {uint32_t(id), source};
      }
    }
    if (args.packed && count > count_before) {
      for (int column = 0; column < dim && bag + 8 < last; column += kCacheLine / sizeof(Value)) {
        __builtin_prefetch(grad + 8 * stride + column);
      }
      const float scale = mean ? 1.f / (count - count_before) : 1.f;
      pack_row(grad, args.packed + int64_t(source) * dim, dim, scale);
    }
  }
  if (!Pooled && !offsets_ascend(batch, span)) return kBadInput;
  return bad_id && !context.library.skip_bad_ids ? kBadInput : count;
}

template <class Value>
int64_t collect_as(const Context& context, const CollectArgs& args, Entry* entries) {
  return context.library.pooling == Pooling::kNone
             ? collect_as<Value, false>(context, args, entries)
             : collect_as<Value, true>(context, args, entries);
}

}  // namespace

int64_t collect(const Context& context, const CollectArgs& args, Entry* entries) {
  switch (context.library.output_dtype) {
    case Dtype::kFloat16:
      return collect_as<Float16>(context, args, entries);
    case Dtype::kBFloat16:
      return collect_as<BFloat16>(context, args, entries);
    default:
      return collect_as<float>(context, args, entries);
  }
}

}  // namespace tbegen::cpu
