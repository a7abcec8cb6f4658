// A cache's pools, and the order of the work on them. An index owns one of these.
//
// Turns run on the caller's stream, one after another. Only records move on the side stream: a
// prefetch's, to slots that no running step has, and queued victims.
#pragma once

#include "cache/records.h"
#include "torch/cuda_call.h"

namespace tbegen::cache {

class Slots {
 public:
  // `fields` has each pool's weight and then its states, and `keys` each pool's int64 keys. All
  // have a row more than the pool has slots. A pool's queue holds `queue_lengths` records.
  Slots(Call&, Tensors fields, Tensors keys, const Numbers& queue_lengths);

  const Pools& pools() const { return pools_; }
  const std::vector<Pool>& described() const { return described_; }  // the host's copy
  int blocks() const;                                                // enough to fill the device

  // Device memory that lasts as long as this, with each byte set to `fill`.
  void* keep(Call&, size_t bytes, int fill = 0);

  template <class T>
  const T* keep(Call& call, const std::vector<T>& values) {
    void* const memory = keep(call, values.size() * sizeof(T));
    upload(call.stream, memory, values.data(), values.size() * sizeof(T));
    return static_cast<const T*>(memory);
  }

  // These enclose each op's work. One that `evicts` may take any slot, so it also follows the
  // kernels that have read the slots on another stream.
  void enter(Call&, bool evicts);
  void leave(Call&);

  // The moves have run before what the caller does next, except the write-back of queued victims.
  void move_now(Call&, const Moves&);
  // Returns at once. The call's memory is kept for as long as they need it.
  void move_aside(Call&, const Moves&);
  // What the caller does next follows all moves.
  void follow_moves(Call&);

  Traffic traffic(Call&);  // waits for the device

 private:
  void run_aside(Call&, const Moves&, Route);

  // Memory that the side stream may still use, allocated on `stream`.
  struct Pending {
    cudaStream_t stream;
    Tensors tensors;
  };

  Tensors tensors_;
  std::vector<Pool> described_;
  Pools pools_{};
  int multiprocessors_;
  bool has_queues_ = false;
  std::optional<cudaStream_t> reader_;
  Mark edited_, read_, moved_;
  std::vector<Pending> pending_;
  Tensors retired_;       // freed once the op has ended, when the emulator has run its work
  SideStream mover_{-1};  // last, so that its work has finished before the memory above is freed
};

// Copies from the device, and waits.
void download(cudaStream_t, void* to, const void* from, size_t bytes);

}  // namespace tbegen::cache
