// The part of an update that needs only the ids: listing them, sorting them and finding their runs.
#pragma once

#include "cuda/launch.h"

namespace tbegen::cuda {

// 32 bits where all the tables' rows fit in them.
struct Keys {
  void* data;
  bool wide;

  TBEGEN_INLINE uint64_t operator[](int i) const {
    return wide ? static_cast<const uint64_t*>(data)[i] : static_cast<const uint32_t*>(data)[i];
  }

  TBEGEN_INLINE void set(int i, uint64_t key) const {
    wide ? void(static_cast<uint64_t*>(data)[i] = key)
         : void(static_cast<uint32_t*>(data)[i] = uint32_t(key));
  }
};

struct alignas(8) ScaledSource {
  uint32_t source;
  float scale;
};

// A step's ids, in the order given. Each has a key, and 4 bytes that are sorted along with it: its
// source, or where there are scales its place in `scaled`.
struct Entries {
  Keys keys;
  uint32_t* payloads;
  ScaledSource* scaled;  // or null
  uint64_t no_key;       // marks what is left out, and sorts last
  int count;
};

// Hands out the parts of one block of memory. With none, it only adds their sizes up.
class Carver {
 public:
  explicit Carver(void* memory = nullptr) : start_(uintptr_t(memory)) {}

  template <class T>
  T* take(size_t count) {
    const size_t at =
        std::exchange(bytes_, bytes_ + ceil_div<size_t>(count * sizeof(T), 256) * 256);
    return reinterpret_cast<T*>(start_ + at);
  }

  size_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  size_t bytes_ = 0;
};

// The batches of a plan.
struct Listing {
  std::vector<BatchArgs> batches;
  std::vector<uint32_t> starts;  // as in `Sources`
  bool was_checked = false;      // if so, a bad batch drops the step and reports nothing
};

class Plan {
 public:
  Plan(const Context&, const std::vector<BatchArgs>&);

  void place(Carver&);

  // Checks the batches and lists their ids, on the context's stream. Nothing after this reads the
  // caller's ids.
  void list(const Context&, const Listing&) const;

  void sort(cudaStream_t) const;

  int count() const { return entries_.count; }
  const Work& work() const { return work_; }
  Keys sorted_keys() const { return sorted_keys_; }

 private:
  cudaError_t sort_entries(void* scratch, size_t& scratch_bytes, cudaStream_t) const;

  Descriptors descriptors_;
  bool is_scaled_;
  Entries entries_{};
  Keys sorted_keys_{};
  void* sort_scratch_ = nullptr;
  size_t sort_scratch_bytes_ = 0;
  Work work_{};
};

// A batch, where its ids go among a step's, and where its gradient starts.
struct Collected {
  BatchArgs batch;
  int first_entry;
  uint32_t first_source;
};

// The kernels, which are the same for every signature.
void launch_collect(const Context&, const std::vector<Collected>&, const Entries&);
void launch_find_runs(cudaStream_t, const Descriptors&, const Entries&, Keys sorted, const Work&);

}  // namespace tbegen::cuda
