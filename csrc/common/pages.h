// Memory on huge pages. With small ones, scattered accesses also miss the TLB.
#pragma once

#include <cstddef>

namespace tbegen {

constexpr size_t kHugePage = 2 << 20;

// Whole huge pages where the system offers them, and otherwise small ones.
class Pages {
 public:
  explicit Pages(size_t bytes);  // throws std::bad_alloc
  Pages(const Pages&) = delete;
  ~Pages();

  void* data() const { return data_; }
  size_t bytes() const { return bytes_; }

 private:
  const size_t bytes_;
  void* const mapping_;
  void* const data_;
};

}  // namespace tbegen
