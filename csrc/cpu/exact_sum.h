// A sum of floats' magnitudes that is kept without rounding, so that its order does not matter.
#pragma once

#include "common/types.h"

namespace tbegen::cpu {

constexpr int32_t kInfinityBits = 0x7F800000;

// Holds up to 2^32 terms.
class ExactSum {
 public:
  // Terms come in blocks, so that vector instructions can add them. Pad the last with zeros.
  static constexpr int kBlock = 128;

  void add(const float (&terms)[kBlock]);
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
