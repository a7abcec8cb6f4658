// Zeroed pages that grow without being copied. Untouched pages take no memory.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <new>
#include <utility>

namespace tbegen::kv {

class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping() {
    if (data_) munmap(data_, size_);
  }

  char* data() const { return data_; }
  size_t size() const { return size_; }

  // The contents keep their pages, at a new address.
  void grow(size_t bytes) {
    bytes = round_up(bytes, page());
    if (bytes <= size_) return;
    char* const place = reserve(bytes);
    if (data_ && mremap(data_, size_, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, place) == MAP_FAILED) {
      munmap(place, bytes);
      throw std::bad_alloc();
    }
    data_ = place;
    size_ = bytes;
    if (bytes >= kHugePage) madvise(data_, size_, MADV_HUGEPAGE);
  }

  // Gives back the whole pages from `offset` on. They read as zeros again.
  void discard_from(size_t offset) {
    offset = round_up(offset, page());
    if (offset < size_ && madvise(data_ + offset, size_ - offset, MADV_DONTNEED) != 0) {
      std::memset(data_ + offset, 0, size_ - offset);  // the pages are locked
    }
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;

  static size_t page() { return size_t(sysconf(_SC_PAGESIZE)); }
  static size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

  static char* reserve(size_t bytes) {
    const size_t slack = bytes >= kHugePage ? kHugePage : 0;
    void* const found = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (found == MAP_FAILED) throw std::bad_alloc();
    char* const begin = static_cast<char*>(found);
    if (!slack) return begin;
    const size_t lead = round_up(uintptr_t(begin), kHugePage) - uintptr_t(begin);
    if (lead) munmap(begin, lead);
    munmap(begin + lead + bytes, slack - lead);
    return begin + lead;
  }

  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace tbegen::kv
