// Scratch memory that is kept between steps, so that a step causes no page faults.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace tbegen::cpu {

constexpr size_t kHugePage = 2 << 20;

// Only advice: where the system has no huge pages, nothing changes.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t begin = (uintptr_t(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (uintptr_t(data) + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class T>
class Buffer {
 public:
  // Room for `count` values, with unspecified contents.
  T* reserve(size_t count) {
    const size_t bytes = count * sizeof(T);
    if (!data_ || bytes > capacity_) {
      const size_t alignment = bytes >= kHugePage / 2 ? kHugePage : 64;
      // With room to spare, because batches vary.
      const size_t capacity = (bytes + bytes / 8 + alignment) & -alignment;
      data_.reset();
      data_.reset(static_cast<T*>(std::aligned_alloc(alignment, capacity)));
      if (!data_) throw std::bad_alloc();
      capacity_ = capacity;
      advise_huge_pages(data_.get(), capacity);
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
  size_t capacity_ = 0;
};

}  // namespace tbegen::cpu
