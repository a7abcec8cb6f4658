#include "cpu/collect.h"

#include "cpu/prefetch.h"

namespace tbegen::cpu {
namespace {

template <class Value>
void pack_row(const void* source, int64_t offset, float* to, int dim, float scale, int64_t ahead) {
  const Value* const from = static_cast<const Value*>(source) + offset;
  int column = 0;
  for (; column + kLanes <= dim; column += kLanes) {
    prefetch<1>(uintptr_t(from) + (ahead + column) * sizeof(Value));
    store<kLanes>(to + column, load<kLanes>(from + column) * scale);
  }
  for (; column < dim; ++column) to[column] = load<1>(from + column)[0] * scale;
}

// Each case is a loop of its own, because with one id a bag its tests would be most of the work.
template <class Id, bool Pooled, bool Weighted, bool Packed>
int64_t collect_as(const Context& context, const CollectArgs& args, Entry* const entries) {
  const Batch& batch = *args.batch;
  const Segment& segment = *args.segment;
  const Span span = args.span;
  const Id* const indices = static_cast<const Id*>(batch.indices.data);
  const IdArray offsets = batch.offsets;
  const Table& table = context.tables[segment.table];
  const uint64_t rows = table.rows, padding = table.padding;
  const float* const sample_weights = batch.sample_weights;
  const bool is_max = context.library.pooling == Pooling::kMax;
  const Dtype dtype = context.library.output_dtype;
  const auto pack = dtype == Dtype::kFloat32   ? pack_row<float>
                    : dtype == Dtype::kFloat16 ? pack_row<Float16>
                                               : pack_row<BFloat16>;

  // Without pooling, every id is a bag of its own.
  const int64_t first = Pooled ? span.bag_begin : span.id_begin;
  const int64_t last = Pooled ? span.bag_end : span.id_end;
  Entry* next = entries;
  uint32_t source = args.first_source;
  for (int64_t bag = first, i = span.id_begin; bag < last; ++bag, ++source) {
    const int64_t end = Pooled ? offsets[bag + 1] : bag + 1;
    if (end < i || end > span.id_end) return kBadInput;
    [[maybe_unused]] const Entry* const bag_entries = next;
    for (; i < end; ++i) {
      const uint64_t id = int64_t(indices[i]);
      if (__builtin_expect(id >= rows, 0)) {
        if (!context.library.skip_bad_ids) return kBadInput;
      } else if (__builtin_expect(id != padding, 1)) {
        const uint32_t slot = Weighted ? args.first_weighted + uint32_t(next - entries) : source;
        if constexpr (Weighted) {
          WeightedSource from{source, {sample_weights ? sample_weights[i] : 1.f}};
          if (is_max) from.position = int32_t(i);
          args.weighted[slot] = from;
        }
        *next++ = {uint32_t(id), slot};
      }
    }
    if constexpr (Packed) {
      if (next == bag_entries) continue;
      const int64_t stride = Pooled ? segment.value_stride : table.dim;
      const int64_t offset =
          Pooled ? segment.value_offset + (bag - segment.first_bag) * stride : bag * stride;
      const bool mean = context.library.pooling == Pooling::kMean;
      pack(batch.values, offset, args.packed + int64_t(source) * table.dim, table.dim,
           mean ? 1.f / (next - bag_entries) : 1.f, 8 * stride);
      if (Weighted && is_max) {
        std::copy_n(batch.winners + offset, table.dim,
                    args.packed_winners + int64_t(source) * table.dim);
      }
    }
  }
  return Pooled || offsets_ascend(batch, span) ? next - entries : kBadInput;
}

// Turns the flags into template arguments, one at a time.
template <class Id, bool... Known, class... Flags>
auto choose(bool flag, Flags... flags) {
  if constexpr (sizeof...(flags) == 0) {
    return flag ? collect_as<Id, Known..., true> : collect_as<Id, Known..., false>;
  } else {
    return flag ? choose<Id, Known..., true>(flags...) : choose<Id, Known..., false>(flags...);
  }
}

}  // namespace

int64_t collect(const Context& context, const CollectArgs& args, Entry* entries) {
  const bool pooled = context.library.pooling != Pooling::kNone;
  const bool weighted = args.weighted, packed = args.packed;
  const auto run = args.batch->indices.wide ? choose<int64_t>(pooled, weighted, packed)
                                            : choose<int32_t>(pooled, weighted, packed);
  return run(context, args, entries);
}

}  // namespace tbegen::cpu
