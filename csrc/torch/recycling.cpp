#include "torch/recycling.h"

#include <dlfcn.h>

#include <atomic>

#include "common/pages.h"

namespace tbegen {
namespace {

constexpr size_t kLargestKept = 256 << 20;

// No lock, so that freeing a tensor is safe on any thread and after a fork.
std::atomic<Pages*> spare[4];

// The newest is kept first, and the oldest is dropped.
void give_back(void*, void* context) {
  Pages* pages = static_cast<Pages*>(context);
  if (pages->bytes() <= kLargestKept) {
    for (auto& slot : spare) pages = pages ? slot.exchange(pages) : nullptr;
  }
  delete pages;
}

Pages* take(size_t bytes) {
  for (auto& slot : spare) {
    Pages* const pages = slot.exchange(nullptr);
    if (!pages) continue;
    if (bytes <= pages->bytes() && pages->bytes() <= bytes + bytes / 2 + kHugePage) return pages;
    delete slot.exchange(pages);
  }
  return new Pages(bytes);
}

}  // namespace

AtenTensorHandle allocate_recycled(const Shape& shape, const Shape& strides, int32_t dtype_code,
                                   size_t bytes) {
  // Part of the stable ABI from 2.11 on.
  using FromBlob = AOTITorchError (*)(void*, int64_t, const int64_t*, const int64_t*, int64_t,
                                      int32_t, int32_t, int32_t, AtenTensorHandle*, int32_t,
                                      const uint8_t*, int64_t, void (*)(void*, void*), void*);
  static const auto from_blob = reinterpret_cast<FromBlob>(dlsym(RTLD_DEFAULT, "torch_from_blob"));
  if (!from_blob || bytes < kHugePage / 2) return nullptr;
  Pages* const pages = take(bytes);
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(from_blob(pages->data(), shape.size(), shape.data(), strides.data(), 0,
                                   dtype_code, aoti_torch_device_type_cpu(), -1, &handle,
                                   aoti_torch_layout_strided(), nullptr, 0, give_back, pages));
  return handle;
}

}  // namespace tbegen
