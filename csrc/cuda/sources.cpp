#include "cuda/sources.h"

namespace tbegen::cuda {
namespace {

constexpr int64_t kReach = UINT32_MAX;
// Copies start at multiples of the most numbers that one access takes.
constexpr int64_t kAlignment = 8;

}  // namespace

Sources::Sources(const Library& library, const std::vector<Batch>& batches, bool copy)
    : batches_(batches), item_(size_of(library.output_dtype)) {
  for (const Batch& batch : batches) {
    starts_.push_back(uint32_t(total_));
    total_ += ceil_div(batch.value_count, kAlignment) * kAlignment;
  }
  if (total_ > kReach) {
    refuse("one step's gradients hold ", total_, " numbers, and CUDA serves at most ", kReach,
           "; use a smaller batch");
  }
  // Winners share their gradient's sources, but not its distance from the other batches'.
  const bool has_several_winners = library.pooling == Pooling::kMax && batches.size() > 1;
  is_in_place_ = !copy && !has_several_winners && find_starts_in_place();
}

bool Sources::find_starts_in_place() {
  for (const Batch& batch : batches_) {
    const auto address = uintptr_t(batch.values);
    if (batch.value_count && (!lowest_ || address < lowest_)) lowest_ = address;
  }
  std::vector<uint32_t> starts;
  for (const Batch& batch : batches_) {
    const uintptr_t bytes = batch.value_count ? uintptr_t(batch.values) - lowest_ : 0;
    if (bytes % item_ || bytes / item_ + batch.value_count > kReach) return false;
    starts.push_back(uint32_t(bytes / item_));
  }
  starts_ = std::move(starts);
  return true;
}

template <class T>
const T* Sources::side_by_side(const Context& context, T* Batch::* array, size_t item) const {
  void* const memory = context.allocate(total_ * item);
  for (size_t b = 0; b < batches_.size(); ++b) {
    const Batch& batch = batches_[b];
    if (batch.value_count == 0) continue;
    check(cudaMemcpyAsync(static_cast<char*>(memory) + starts_[b] * item, batch.*array,
                          batch.value_count * item, cudaMemcpyDeviceToDevice, context.stream),
          "copy a gradient");
  }
  return static_cast<const T*>(memory);
}

const void* Sources::gradient(const Context& context) const {
  return is_in_place_ ? reinterpret_cast<const void*>(lowest_)
                      : side_by_side(context, &Batch::values, item_);
}

const int32_t* Sources::winners(const Context& context) const {
  if (context.library.pooling != Pooling::kMax || batches_.empty()) return nullptr;
  return is_in_place_ ? batches_[0].winners
                      : side_by_side(context, &Batch::winners, sizeof(int32_t));
}

}  // namespace tbegen::cuda
