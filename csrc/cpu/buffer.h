// Scratch memory that is kept between steps, so that a step causes no page faults.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "common/pages.h"

namespace tbegen::cpu {

template <class T>
class Buffer {
 public:
  // Room for `count` values, with unspecified contents.
  T* reserve(size_t count) {
    const size_t bytes = count * sizeof(T);
#ifdef __SANITIZE_ADDRESS__  // nothing to spare, so that an overrun is seen
    data_.reset(::operator new(bytes, std::align_val_t(64)),
                [](void* block) { ::operator delete(block, std::align_val_t(64)); });
    capacity_ = bytes;
#endif
    if (!data_ || bytes > capacity_) {
      data_.reset();
      capacity_ = (bytes + bytes / 8 + 64) & -64;  // with room to spare, because batches vary
      if (capacity_ >= kHugePage / 2) {
        const auto pages = std::make_shared<Pages>(capacity_);
        data_ = std::shared_ptr<void>(pages, pages->data());
      } else if (void* const block = std::aligned_alloc(64, capacity_)) {
        data_.reset(block, std::free);
      } else {
        throw std::bad_alloc();
      }
    }
    return static_cast<T*>(data_.get());
  }

 private:
  std::shared_ptr<void> data_;
  size_t capacity_ = 0;
};

}  // namespace tbegen::cpu
