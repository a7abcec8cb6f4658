// Builds the table of CPU kernels for one signature.
#pragma once

#include "common/add_gradient.h"
#include "cpu/lookup_kernels.h"
#include "cpu/norm_kernel.h"
#include "cpu/update_kernel.h"

namespace tbegen::cpu {

// The bits are those of TBEGEN_X86_FEATURES.
constexpr int kRequiredFeatures = 0
#ifdef __AVX__
                                  | 1 << 0
#endif
#ifdef __AVX2__
                                  | 1 << 1
#endif
#ifdef __BMI2__
                                  | 1 << 2
#endif
#ifdef __AVX512F__
                                  | 1 << 3
#endif
#ifdef __AVX512VL__
                                  | 1 << 4
#endif
#ifdef __AVX512BW__
                                  | 1 << 5
#endif
    ;

template <class Config, int Dim>
constexpr WidthKernels width_kernels() {
  WidthKernels kernels{forward<Config, Dim>, nullptr, nullptr, nullptr, nullptr};
  if constexpr (Config::kPooling == Pooling::kSum || Config::kPooling == Pooling::kMean) {
    kernels.sample_weight_gradient = sample_weight_gradient<Config, Dim>;
  }
  if constexpr (!std::is_void_v<typename Config::Optimizer>) {
    kernels.update = update<Config, Dim>;
    kernels.sum_each_slice = sum_each_slice<Config, Dim>;
  }
  if constexpr (std::is_same_v<typename Config::Optimizer, AddGradient>) {
    kernels.measure = measure<Config, Dim>;
  }
  return kernels;
}

template <class Optimizer>
void hoist(const double* hyperparameters, double step, void* scalars) {
  *static_cast<typename Optimizer::Scalars*>(scalars) = Optimizer::hoist(hyperparameters, step);
}

// Only constant data: this runs before the processor's features have been checked.
template <class Config, int... Dims>
const Kernels& kernels_for() {
  using Optimizer = typename Config::Optimizer;
  static constexpr WidthKernels kWidths[] = {width_kernels<Config, Dims>()...};
  if constexpr (std::is_void_v<Optimizer>) {
    static constexpr Kernels kKernels{kWidths, nullptr, 0, kRequiredFeatures};
    return kKernels;
  } else {
    static constexpr Kernels kKernels{kWidths, hoist<Optimizer>,
                                      sizeof(typename Optimizer::Scalars), kRequiredFeatures};
    return kKernels;
  }
}

// A width of a library of quantised tables. Its format takes the place of the tables' dtype.
template <class Config, int Dim, class Format>
struct EncodedWidth : Config {
  using Weight = Format;
  static constexpr int kDim = Dim;
};

template <class... Widths>
const Kernels& kernels_for_formats() {
  static constexpr WidthKernels kWidths[] = {width_kernels<Widths, Widths::kDim>()...};
  static constexpr Kernels kKernels{kWidths, nullptr, 0, kRequiredFeatures};
  return kKernels;
}

}  // namespace tbegen::cpu
