#include "common/pages.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

namespace tbegen {
namespace {

constexpr uintptr_t round_up(uintptr_t x) { return (x + kHugePage - 1) & -kHugePage; }

}  // namespace

// Mapped rather than taken from malloc, whose recycled memory already has small pages.
Pages::Pages(size_t bytes)
    : bytes_(round_up(bytes)),
      mapping_(mmap(nullptr, bytes_ + kHugePage, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
      data_(reinterpret_cast<void*>(round_up(uintptr_t(mapping_)))) {
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes_, MADV_HUGEPAGE);
#endif
}

Pages::~Pages() { munmap(mapping_, bytes_ + kHugePage); }

}  // namespace tbegen
