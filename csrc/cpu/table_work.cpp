#include "cpu/table_work.h"

namespace tbegen::cpu {
namespace {

constexpr int64_t kIdsPerBucket = 64 << 10;

// Splitting a table's ids takes a pass of its own, so it is done only for balance, or so that the
// sort fits the cache.
int bucket_bits(int64_t ids, int64_t share) {
  const int64_t most = std::min(share, kIdsPerBucket);
  return ids * 3 / 4 < most ? 0 : std::clamp(bit_width(ids / most), 1, kMaxBucketBits);
}

bool is_pooled(const Context& context) { return context.library.pooling != Pooling::kNone; }

}  // namespace

// Kernels read floats at one stride. Rows that are read many times are also worth a copy that fits
// the cache, because far-apart rows compete for a few of its sets.
int64_t packed_floats(const Context& context, const TableUses& uses) {
  const int dim = uses.table->dim;
  const bool pooled = is_pooled(context);
  const bool is_needed = context.library.output_dtype != Dtype::kFloat32 ||
                         context.library.pooling == Pooling::kMean ||
                         (pooled ? uses.count > 1 : uses.first->batch != uses.end()[-1].batch);
  const bool pays = pooled && uses.ids >= 8 * uses.bags && uses.bags * dim <= kCachedFloats &&
                    uses.first->segment->value_stride != dim;
  if (uses.ids == 0 || !(is_needed || pays)) return 0;
  return ceil_div<int64_t>((pooled ? uses.bags : uses.ids) * dim, 16) * 16;
}

bool is_small(const TableUses& uses, int64_t share) {
  return uses.ids <= kLeastIdsPerPiece && bucket_bits(uses.ids, share) == 0;
}

void TableWork::plan(const Context& context, const TableUses& uses, int64_t share,
                     Scratch scratch) {
  const Table& table = *uses.table;
  entries_ = scratch.entries;
  gradients_ = {scratch.packed, table.dim, scratch.weighted, scratch.packed_winners};
  if (!scratch.packed) {
    gradients_.rows = static_cast<const float*>(uses.first->batch->values);
    if (is_pooled(context) && uses.ids > 0) {
      const Segment& segment = *uses.first->segment;
      gradients_.rows += segment.value_offset;
      gradients_.stride = segment.value_stride;
      if (const int32_t* winners = uses.first->batch->winners) {
        gradients_.winners = winners + segment.value_offset;
      }
    }
  }
  bucketing_ = {table.rows, bucket_bits(uses.ids, share)};
  hot_rows_.find(uses, bucketing_, share);
  cut_into_pieces(context, uses, scratch);
  bucket_sizes_.assign(bucketing_.buckets() + hot_rows_.count(), 0);
  starts_.resize(pieces_.size() * (bucket_sizes_.size() + 1));
  uncollected_.start(pieces_.size());
}

void TableWork::cut_into_pieces(const Context& context, const TableUses& uses, Scratch scratch) {
  // Every bucket has a range in every piece, so the number of pieces is bounded too.
  const int64_t per_piece = std::max(kLeastIdsPerPiece, uses.ids >> kMaxBucketBits);
  const bool pooled = is_pooled(context);
  parts_.clear();
  pieces_.clear();
  sources_ = 0;
  int64_t entries = 0;
  for (const Use& use : uses) {
    // Unpooled gradients that are read in place are numbered like their ids.
    if (!pooled && !scratch.packed) sources_ = uint32_t(use.span.id_begin);
    spans_.clear();
    cut(context, *use.batch, use.span, use.span.ids() / per_piece, spans_);
    for (const Span& span : spans_) {
      if (pieces_.empty() || pieces_.back().ids + span.ids() > per_piece) {
        pieces_.push_back({parts_.size(), 0, entries, 0});
      }
      parts_.push_back({use.batch, use.segment, span, sources_, scratch.packed,
                        scratch.packed_winners, scratch.weighted, uint32_t(entries)});
      pieces_.back().end_part = parts_.size();
      pieces_.back().ids += span.ids();
      entries += span.ids();
      sources_ += pooled ? span.bag_end - span.bag_begin : span.ids();
    }
  }
}

const Batch* TableWork::collect_piece(const Context& context, size_t index, Entry* staging) {
  const Piece& piece = pieces_[index];
  const auto first = uint32_t(piece.first_entry);
  Entry* const listed = is_split() ? staging : entries_ + first;
  uint32_t count = 0;
  for (size_t part = piece.first_part; part < piece.end_part; ++part) {
    const int64_t more = collect(context, parts_[part], listed + count);
    if (more == kBadInput) return parts_[part].batch;
    count += uint32_t(more);
  }
  uint32_t* const starts = &starts_[index * (bucket_sizes_.size() + 1)];
  if (is_split()) {
    partition({staging, staging + count}, bucketing_, hot_rows_, entries_, first, starts);
  } else {
    starts[0] = first;
    starts[1] = first + count;
  }
  if (uncollected_.is_last()) size_buckets();
  return nullptr;
}

void TableWork::size_buckets() {
  const size_t buckets = bucket_sizes_.size();
  for (size_t piece = 0; piece < pieces_.size(); ++piece) {
    const uint32_t* const starts = &starts_[piece * (buckets + 1)];
    for (size_t b = 0; b < buckets; ++b) bucket_sizes_[b] += starts[b + 1] - starts[b];
  }
}

}  // namespace tbegen::cpu
