#include "cpu/exact_sum.h"

#include <algorithm>

namespace tbegen::cpu {

void ExactSum::add(const ExactSum& other) {
  for (int bin = 0; bin < kBins; ++bin) bins_[bin] += other.bins_[bin];
  largest_ = std::max(largest_, other.largest_);
}

double ExactSum::total() const {
  if (largest_ >= kInfinityBits) return largest();
  double total = 0, unit = 0x1p-149;
  for (int bin = 0; bin < kBins; ++bin, unit *= 1 << kBinBits) total += double(bins_[bin]) * unit;
  return total;
}

}  // namespace tbegen::cpu
