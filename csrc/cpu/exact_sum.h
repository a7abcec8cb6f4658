// A sum of floats' magnitudes that is kept without rounding, so that its order does not matter.
#pragma once

#include "common/types.h"

namespace tbegen::cpu {

constexpr int32_t kInfinityBits = 0x7F800000;

// Holds up to 2^32 terms.
class ExactSum {
 public:
  TBEGEN_INLINE void add(float term) {
    const uint32_t bits = bit_cast<uint32_t>(term) & 0x7FFFFFFF;
    // Subnormals are spaced like the first normal numbers, and lack their leading one.
    const uint32_t shift = bits < 1 << 23 ? 0 : (bits >> 23) - 1;
    bins_[shift / kBinBits] += uint64_t(bits - (shift << 23)) << shift % kBinBits;
    largest_ = bits > largest_ ? bits : largest_;
  }

  void add(const ExactSum& other);

  // Both are NaN if a term was, and else infinite if one was.
  double total() const;
  float largest() const { return bit_cast<float>(largest_); }

 private:
  static constexpr int kBinBits = 8, kBins = 256 / kBinBits;

  uint64_t bins_[kBins] = {};  // in units of 2^(kBinBits * bin - 149)
  uint32_t largest_ = 0;
};

}  // namespace tbegen::cpu
