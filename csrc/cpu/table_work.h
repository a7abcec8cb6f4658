// One table's share of a step, and its tasks. Each table plans for itself, so that threads can
// share the planning.
#pragma once

#include "cpu/collect.h"
#include "cpu/grouping.h"
#include "cpu/threads.h"

namespace tbegen::cpu {

constexpr int64_t kLeastIdsPerPiece = 8 << 10;
// A gradient of this size stays in the second cache while rows stream through.
constexpr int64_t kCachedFloats = 64 << 10;

// A task of the first phase: a part of one use of a table, or several small uses.
struct Piece {
  size_t first_part, end_part;
  int64_t first_entry;  // among the table's
  int64_t ids;
};

// A table's part of the step's scratch.
struct Scratch {
  Entry* entries;            // one for each id
  WeightedSource* weighted;  // the same, or null
  float* packed;             // null if kernels read the gradient in place
  int32_t* packed_winners;   // as many, for max pooling
};

// The size of the copy of a table's gradient, or 0 if it needs none.
int64_t packed_floats(const Context&, const TableUses&);

// Whether plan() will give a table one piece and one bucket.
bool is_small(const TableUses&, int64_t share);

// Kept between steps, so that its vectors need no new memory.
class alignas(64) TableWork {
 public:
  // Chooses the buckets, of which none should have many more than `share` ids, and the pieces.
  // Throws if the offsets are malformed.
  void plan(const Context&, const TableUses&, int64_t share, Scratch);

  const std::vector<Piece>& pieces() const { return pieces_; }
  bool is_split() const { return bucketing_.buckets() > 1; }

  // Lists a piece's entries by bucket. A split table needs `staging` with room for them. Returns a
  // batch that has a fault, or null.
  const Batch* collect_piece(const Context&, size_t piece, Entry* staging);

  // Once every piece is collected: how many entries each bucket has. Hot rows' come last.
  const std::vector<uint32_t>& bucket_sizes() const { return bucket_sizes_; }
  bool is_hot(size_t bucket) const { return bucket >= bucketing_.buckets(); }
  BucketEntries entries_of(size_t bucket) const {
    return {entries_, &starts_[bucket], bucket_sizes_.size() + 1, pieces_.size()};
  }

  int low_bits() const { return bucketing_.low_bits(); }
  const Gradients& gradients() const { return gradients_; }
  uint32_t sources() const { return sources_; }

 private:
  void cut_into_pieces(const Context&, const TableUses&, Scratch);
  void size_buckets();

  Entry* entries_;
  Gradients gradients_;
  uint32_t sources_;  // the end of their numbers
  Bucketing bucketing_;
  HotRows hot_rows_;
  std::vector<Span> spans_;
  std::vector<CollectArgs> parts_;
  std::vector<Piece> pieces_;
  std::vector<uint32_t> starts_;  // for each piece: each bucket's first entry, and the end
  std::vector<uint32_t> bucket_sizes_;
  Countdown uncollected_;
};

}  // namespace tbegen::cpu
