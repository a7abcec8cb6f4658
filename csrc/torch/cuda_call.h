// One op's hold on the device, and the order of work between streams.
#pragma once

#include "cuda/launch.h"
#include "torch/arguments.h"
#include "torch/cuda_platform.h"

namespace tbegen::cuda {

inline Tensor allocate_bytes(size_t bytes, Device device) {
  return allocate({ceil_div<int64_t>(std::max<size_t>(bytes, 1), 8)}, Dtype::kInt64, device);
}

// The device, torch's current stream, and the memory that the op's work uses.
struct Call {
  explicit Call(Device device)
      : device(device),
        guard(platform::use_device(device)),
        stream(platform::current_stream(device)) {
    cudaStreamCaptureStatus status;
    check(cudaStreamGetCaptureInfo(stream, &status, &capture), "query a stream");
    is_capturing = status != cudaStreamCaptureStatusNone;
    capture = is_capturing ? capture + 1 : 0;
  }
  Call(const Call&) = delete;
  ~Call() { platform::before_return(stream); }  // for an op that throws

  void finish() const { check(platform::before_return(stream), "run a kernel"); }

  void* allocate(size_t bytes) {
    tensors.push_back(allocate_bytes(bytes, device));
    platform::mark_uninitialised(tensors.back().data_ptr(), bytes, stream);
    return tensors.back().data_ptr();
  }

  const Device device;
  const std::shared_ptr<void> guard;
  const cudaStream_t stream;
  bool is_capturing;
  unsigned long long capture = 0;  // names the graph that is being captured; 0 for none
  Tensors tensors;
};

// A stream of our own, made on first use.
class SideStream {
 public:
  explicit SideStream(int priority) : priority_(priority) {}
  SideStream(const SideStream&) = delete;

  ~SideStream() {
    if (!stream_) return;
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
  }

  cudaStream_t get() {
    if (!stream_) {
      check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, priority_),
            "create a stream");
    }
    return stream_;
  }

 private:
  const int priority_;
  cudaStream_t stream_ = nullptr;
};

// A point in a stream's work.
class Mark {
 public:
  Mark() { check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event"); }
  Mark(const Mark&) = delete;
  ~Mark() { cudaEventDestroy(event_); }

  void set(cudaStream_t stream) {
    check(cudaEventRecord(event_, stream), "record an event");
    stream_ = stream;
  }

  // The stream's later work waits for the point.
  void hold(cudaStream_t stream) const {
    if (stream_.value_or(stream) == stream) return;
    check(cudaStreamWaitEvent(stream, event_, 0), "wait for an event");
  }

  // For a stream that is being captured: each replay waits for where the point is by then.
  void hold_replays(cudaStream_t stream) const {
    check(cudaStreamWaitEvent(stream, event_, cudaEventWaitExternal), "wait for an event");
  }

 private:
  cudaEvent_t event_;
  std::optional<cudaStream_t> stream_;
};

}  // namespace tbegen::cuda
