// A step has two parallel phases. The first checks the batches, and splits each table's
// occurrences into buckets by row. The second sorts each bucket and updates its rows. A row's
// occurrences keep their order throughout, so no result depends on how the work was cut.
#include "cpu/update.h"

#include <tuple>

#include "common/rounding.h"
#include "cpu/collect.h"
#include "cpu/grouping.h"
#include "cpu/rooms.h"
#include "cpu/threads.h"

namespace tbegen::cpu {
namespace {

constexpr int64_t kLeastIdsPerThread = 1024;
constexpr int64_t kMostUnsplitIds = 64 << 10;
constexpr int64_t kIdsPerBucket = 32 << 10;
constexpr int64_t kLeastIdsPerPiece = 8 << 10;
constexpr int kTasksPerThread = 2;
constexpr int64_t kCachedFloats = 64 << 10;

// One table's share of the step.
struct TableWork {
  std::vector<CollectArgs> uses;  // whole segments
  int64_t ids = 0;
  int64_t bags = 0;
  Bucketing bucketing;
  int64_t longest_bucket = 0;  // its cost
  size_t first_piece = 0, end_piece = 0;
  const float* grad = nullptr;
  int64_t grad_stride = 0;
  WeightedSource* weighted = nullptr;
};

// A task of the first phase: a part of one use of a table, or several small uses.
struct Piece {
  size_t first_part, end_part;
  int64_t ids;
  Bucketing bucketing;
  int64_t first_entry;
  int64_t first_bucket_start;
  int64_t ticket = Rooms::kThreads;
};

// A task of the second.
struct Bucket {
  int table;
  size_t first_range, range_count;
  uint32_t count;
  int64_t ticket = Rooms::kThreads;

  int64_t room() const { return ceil_div<int64_t>(int64_t(count) + kLookahead + 1, 16) * 16; }
};

// In no unit. A large table misses the cache more.
int64_t cost(uint32_t ids, const Table& table) {
  return (int64_t(ids) + 2 * std::min(ids, table.rows / 4)) * (table.dim + 32);
}

// Splitting a table's ids takes a pass of its own, so it is done only for balance, or so that the
// sort fits the cache.
int bucket_bits(int64_t ids, int64_t share) {
  if (ids * 3 / 4 < std::min(share, kMostUnsplitIds)) return 0;
  return std::clamp(bit_width(ids / std::min(share, kIdsPerBucket)), 1, kMaxBucketBits);
}

class Update {
 public:
  Update(const Context& context, const Step& step, Workspace& workspace)
      : context_(context),
        step_(step),
        workspace_(workspace),
        pooled_(context.library.pooling != Pooling::kNone),
        tables_(context.tables.size()) {}

  void run() {
    find_uses();
    place_gradients();
    cut_into_pieces();
    collect_pieces();
    list_buckets();
    update_buckets();
  }

 private:
  void find_uses() {
    for (const Batch& batch : step_.batches) {
      const std::vector<Span> spans = segment_spans(context_, batch);
      for (size_t s = 0; s < spans.size(); ++s) {
        const Segment& segment = batch.segments[s];
        if (step_.frozen[segment.table]) continue;
        TableWork& table = tables_[segment.table];
        table.uses.push_back({&batch, &segment, spans[s], 0, nullptr, nullptr, 0});
        table.ids += spans[s].id_end - spans[s].id_begin;
        table.bags += segment.bags;
      }
      weighted_ |= batch.sample_weights != nullptr;
    }
    for (const TableWork& table : tables_) ids_ += table.ids;
    threads_ = int(std::clamp<int64_t>(ids_ / kLeastIdsPerThread, 1, available_threads()));
  }

  // Kernels read floats at one stride. Rows that are read many times are also worth a copy that
  // fits the cache, because far-apart rows compete for a few of its sets.
  bool needs_packing(const TableWork& table, int dim) const {
    if (context_.library.output_dtype != Dtype::kFloat32) return true;
    if (!pooled_) return step_.batches.size() > 1;
    return context_.library.pooling == Pooling::kMean || table.uses.size() > 1 ||
           (table.ids >= 8 * table.bags && table.bags * dim <= kCachedFloats &&
            table.uses[0].segment->value_stride != dim);
  }

  void place_gradients() {
    const auto packed_size = [&](size_t t) -> int64_t {
      const TableWork& table = tables_[t];
      const int dim = context_.tables[t].dim;
      if (table.ids == 0 || !needs_packing(table, dim)) return 0;
      return ceil_div<int64_t>((pooled_ ? table.bags : table.ids) * dim, 16) * 16;
    };
    int64_t total = 0;
    for (size_t t = 0; t < tables_.size(); ++t) total += packed_size(t);
    float* packed = workspace_.packed.reserve(total);
    for (size_t t = 0; t < tables_.size(); ++t) {
      TableWork& table = tables_[t];
      if (table.ids == 0) continue;
      const int64_t size = packed_size(t);
      const Segment& segment = *table.uses[0].segment;
      const auto* in_place = static_cast<const float*>(table.uses[0].batch->values);
      table.grad = size ? packed : in_place + (pooled_ ? segment.value_offset : 0);
      table.grad_stride = size || !pooled_ ? context_.tables[t].dim : segment.value_stride;
      uint32_t source = 0;
      for (CollectArgs& use : table.uses) {
        use.packed = size ? packed : nullptr;
        use.first_source = size || pooled_ ? source : uint32_t(use.span.id_begin);
        source += pooled_ ? use.segment->bags : use.span.id_end - use.span.id_begin;
      }
      packed += size;
    }
  }

  void cut_into_pieces() {
    const int64_t share =
        threads_ == 1 ? kMaxIds : std::max(kLeastIdsPerThread, ids_ / (threads_ * kTasksPerThread));
    WeightedSource* weighted = weighted_ ? workspace_.weighted.reserve(ids_) : nullptr;
    int64_t entries = 0, bucket_starts = 0;
    std::vector<Span> spans;
    for (size_t t = 0; t < tables_.size(); ++t) {
      TableWork& table = tables_[t];
      table.bucketing = {context_.tables[t].rows, bucket_bits(table.ids, share)};
      table.weighted = weighted;
      table.first_piece = pieces_.size();
      // Every bucket has a range in every piece, so the number of pieces is bounded too.
      const int64_t per_piece = std::max(kLeastIdsPerPiece, table.ids >> kMaxBucketBits);
      for (const CollectArgs& use : table.uses) {
        spans.clear();
        cut(context_, *use.batch, use.span, (use.span.id_end - use.span.id_begin) / per_piece,
            spans);
        for (const Span& span : spans) {
          CollectArgs args = use;
          args.span = span;
          args.first_source +=
              pooled_ ? span.bag_begin - use.span.bag_begin : span.id_begin - use.span.id_begin;
          args.weighted = weighted;
          args.first_weighted = uint32_t(entries);
          const int64_t ids = span.id_end - span.id_begin;
          if (pieces_.size() == table.first_piece || pieces_.back().ids + ids > per_piece) {
            pieces_.push_back({parts_.size(), 0, 0, table.bucketing, entries, bucket_starts});
            bucket_starts += table.bucketing.buckets() + 1;
          }
          parts_.push_back(args);
          pieces_.back().end_part = parts_.size();
          pieces_.back().ids += ids;
          entries += ids;
        }
      }
      table.end_piece = pieces_.size();
    }
    entries_ = workspace_.entries.reserve(entries);
    bucket_starts_ = workspace_.bucket_starts.reserve(bucket_starts);
  }

  void collect_pieces() {
    const int threads = ids_ < kLeastIdsPerPiece ? 1 : threads_;
    Rooms rooms(ids_, threads);
    for (Piece& piece : pieces_) {
      if (piece.bucketing.buckets() > 1) piece.ticket = rooms.book(piece.ids);
    }
    Entry* const staging = workspace_.task_entries.reserve(rooms.total());
    std::atomic<const Batch*> faulty{nullptr};
    each_task(threads, pieces_.size(), [&](size_t task, int thread) {
      const Piece& piece = pieces_[task];
      if (const Batch* batch = collect_piece(piece, staging + rooms.start(piece.ticket, thread))) {
        faulty = batch;
      }
    });
    if (faulty) throw_first_fault(context_, *faulty);
  }

  // Returns a batch that has a fault, or null.
  const Batch* collect_piece(const Piece& piece, Entry* staging) const {
    const bool split = piece.bucketing.buckets() > 1;
    Entry* const out = entries_ + piece.first_entry;
    uint32_t* const starts = bucket_starts_ + piece.first_bucket_start;
    uint32_t count = 0;
    for (size_t part = piece.first_part; part < piece.end_part; ++part) {
      const int64_t listed = collect(context_, parts_[part], (split ? staging : out) + count);
      if (listed == kBadInput) return parts_[part].batch;
      count += uint32_t(listed);
    }
    if (split) {
      partition(staging, count, piece.bucketing, out, starts);
    } else {
      starts[0] = 0;
      starts[1] = count;
    }
    return nullptr;
  }

  void list_buckets() {
    for (size_t t = 0; t < tables_.size(); ++t) {
      TableWork& table = tables_[t];
      for (uint32_t b = 0; b < table.bucketing.buckets(); ++b) {
        Bucket bucket{int(t), ranges_.size(), table.end_piece - table.first_piece, 0};
        for (size_t p = table.first_piece; p < table.end_piece; ++p) {
          const Entry* const entries = entries_ + pieces_[p].first_entry;
          const uint32_t* const starts = bucket_starts_ + pieces_[p].first_bucket_start;
          ranges_.push_back({entries + starts[b], entries + starts[b + 1]});
          bucket.count += starts[b + 1] - starts[b];
        }
        if (bucket.count) buckets_.push_back(bucket);
        table.longest_bucket =
            std::max(table.longest_bucket, cost(bucket.count, context_.tables[t]));
      }
    }
    // The longest first, so that threads finish together. A table's buckets stay side by side, as
    // they read the same gradient. Among equals the last table leads: the lookup read it last.
    const auto rank = [&](const Bucket& bucket) {
      return std::tuple(tables_[bucket.table].longest_bucket, bucket.table, bucket.count);
    };
    std::sort(buckets_.begin(), buckets_.end(),
              [&](const Bucket& a, const Bucket& b) { return rank(a) > rank(b); });
  }

  void update_buckets() {
    Rooms rooms(ids_, threads_);
    for (Bucket& bucket : buckets_) bucket.ticket = rooms.book(bucket.room());
    Entry* const task_entries = workspace_.task_entries.reserve(2 * rooms.total());
    uint32_t* const task_runs = workspace_.task_runs.reserve(rooms.total());
    void* const scalars = workspace_.scalars.reserve(context_.kernels.scalar_bytes);

    // Nothing can fail from here on.
    Clock clock = step_.clock;
    clock.advance();
    double hyperparameters[kMaxHyperparameters];
    std::transform(step_.hyperparameters.begin(), step_.hyperparameters.end(), hyperparameters,
                   [](const Hyperparameter& given) { return given.value; });
    context_.kernels.hoist(hyperparameters, double(clock.step), scalars);
    const uint64_t step_key = rounding::step_key(clock.seed, clock.step);

    each_task(threads_, buckets_.size(), [&](size_t task, int thread) {
      const Bucket& bucket = buckets_[task];
      const Table& table = context_.tables[bucket.table];
      const TableWork& work = tables_[bucket.table];
      const int64_t start = rooms.start(bucket.ticket, thread);
      Entry* const entries = task_entries + 2 * start;
      const SortSpace space{{entries, entries + bucket.room()}, task_runs + start};
      const Runs runs = sort_into_runs(&ranges_[bucket.first_range], bucket.range_count,
                                       bucket.count, work.bucketing.low_bits(), space);
      context_.kernels.widths[table.width].update({&table, runs.entries, space.run_starts,
                                                   runs.count, work.grad, work.grad_stride,
                                                   work.weighted, scalars, step_key});
    });
  }

  const Context& context_;
  const Step& step_;
  Workspace& workspace_;
  const bool pooled_;
  bool weighted_ = false;
  int64_t ids_ = 0;
  int threads_ = 1;
  std::vector<TableWork> tables_;
  std::vector<CollectArgs> parts_;
  std::vector<Piece> pieces_;
  std::vector<EntryRange> ranges_;
  std::vector<Bucket> buckets_;
  Entry* entries_ = nullptr;
  uint32_t* bucket_starts_ = nullptr;
};

}  // namespace

void run_update(const Context& context, const Step& step, Workspace& workspace) {
  Update(context, step, workspace).run();
}

}  // namespace tbegen::cpu
