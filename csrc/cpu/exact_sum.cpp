#include "cpu/exact_sum.h"

#include <algorithm>

namespace tbegen::cpu {

void ExactSum::add(const float (&terms)[kBlock]) {
  uint32_t bins[kBlock], values[kBlock], first = kBins, last = 0, largest = largest_;
  for (int i = 0; i < kBlock; ++i) {
    const uint32_t bits = bit_cast<uint32_t>(terms[i]) & 0x7FFFFFFF;
    // Subnormals are spaced like the first normal numbers, and lack their leading one.
    const uint32_t shift = std::max(bits >> 23, 1u) - 1, bin = shift / kBinBits;
    bins[i] = bin;
    values[i] = (bits - (shift << 23)) << shift % kBinBits;
    first = std::min(first, bin | -uint32_t(bits == 0));
    last = std::max(last, bin);
    largest = std::max(largest, bits);
  }
  largest_ = largest;
  for (uint32_t bin = first; bin <= last; ++bin) {
    uint64_t sum = 0;
    for (int i = 0; i < kBlock; ++i) sum += values[i] & -uint32_t(bins[i] == bin);
    bins_[bin] += sum;
  }
}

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
