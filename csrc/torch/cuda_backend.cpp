#include <mutex>
#include <numeric>

#include "cuda/lookup.h"
#include "cuda/update.h"
#include "torch/backend.h"
#include "torch/cuda_faults.h"
#include "torch/cuda_platform.h"

namespace tbegen::cuda {
namespace {

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status), "query a stream");
  return status != cudaStreamCaptureStatusNone;
}

// Kernels move as many bytes at once as the size of a row allows, up to 16.
void require_alignment(const TableSet& set) {
  for (size_t t = 0; t < set.tables.size(); ++t) {
    const Table& table = set.tables[t];
    if (set.library.formats) {
      const int bytes = set.library.formats[table.width].cuda_alignment;
      if ((uintptr_t(table.weight) | table.encoding.row_bytes) % bytes == 0) continue;
      refuse("the rows of table '", table_name(set.arguments.names, t), "' do not start at ",
             "multiples of ", bytes, " bytes, which CUDA needs for their format and width; pass ",
             "a clone without padding");
    }
    const auto require = [&](const void* data, Dtype dtype) {
      const int bytes = std::gcd(16, table.dim * size_of(dtype));
      if (uintptr_t(data) % bytes == 0) return;
      refuse("a tensor of table '", table_name(set.arguments.names, t), "' does not start at a ",
             "multiple of ", bytes, " bytes, which CUDA needs for its width; pass a clone of it");
    };
    require(table.weight, set.library.weight_dtype);
    for (int s = 0; s < set.library.state_count; ++s) {
      if (!set.library.states[s].per_row) require(table.state[s], set.library.states[s].dtype);
    }
  }
}

// One op's hold on the device, torch's current stream, and the memory that its work uses.
struct Call {
  explicit Call(Device device)
      : device(device),
        guard(platform::use_device(device)),
        stream(platform::current_stream(device)) {}
  Call(const Call&) = delete;
  ~Call() { platform::before_return(stream); }  // for an op that throws

  void finish() const { check(platform::before_return(stream), "run a kernel"); }

  void* allocate_bytes(size_t bytes) {
    const int64_t words = ceil_div<int64_t>(std::max<size_t>(bytes, 1), 4);
    tensors.push_back(allocate({words}, Dtype::kInt32, device));
    platform::mark_uninitialised(tensors.back().data_ptr(), words * 4);
    return tensors.back().data_ptr();
  }

  const Device device;
  const std::shared_ptr<void> guard;
  const cudaStream_t stream;
  Tensors tensors;
};

class SyncChannel : public Channel {
 public:
  SyncChannel(const Kernels& kernels, const Call& call, std::vector<std::string> names)
      : device_(call.device), kernels_(kernels), faults_(device_, call.stream, std::move(names)) {}

  void forward(const TableSet& set, const Batch& batch, int64_t* skipped) override {
    Call call(device_);
    if (faults_.has_fault() && !is_capturing(call.stream)) wait();
    platform::mark_uninitialised(batch.values,
                                 batch.value_count * size_of(set.library.output_dtype));
    follow_updates(call);
    launch_forward(context(call, set), batch, skipped);
    call.finish();
  }

  void sample_weight_gradient(const TableSet& set, const Batch& batch, float* result) override {
    Call call(device_);
    follow_updates(call);
    launch_sample_weight_gradient(context(call, set), batch, result);
    call.finish();
  }

  void update(Update update) override {
    Call call(device_);
    const std::lock_guard lock(mutex_);  // two threads' steps must not interleave
    UpdateLaunch(context(call, *update.tables), update.step, false).finish(call.stream);
    call.finish();
  }

  // The stream orders the first part of an update before whatever the caller does next.
  Copies update_copies() const override { return {}; }

  void wait() override {
    Call call(device_);
    if (is_capturing(call.stream)) {
      throw std::runtime_error(
          "flush() waits for the device, so it cannot be captured in a CUDA graph; call it after "
          "the replay");
    }
    follow_updates(call);
    const std::lock_guard lock(mutex_);
    check(cudaDeviceSynchronize(), "finish its work");
    faults_.raise(call.stream);
  }

 protected:
  // Makes the call's stream wait for updates that run elsewhere.
  virtual void follow_updates(Call&) {}

  Context context(Call& call, const TableSet& set) const {
    require_alignment(set);
    return {set.library, kernels_,
            set.tables,  faults_.sink(),
            call.stream, [&call](size_t bytes) { return call.allocate_bytes(bytes); }};
  }

  const Device device_;
  std::mutex mutex_;

 private:
  const Kernels& kernels_;
  FaultLog faults_;
};

class AsyncChannel : public SyncChannel {
 public:
  AsyncChannel(const Kernels& kernels, const Call& call, std::vector<std::string> names)
      : SyncChannel(kernels, call, std::move(names)) {
    check(cudaStreamCreateWithFlags(&side_, cudaStreamNonBlocking), "create a stream");
    for (cudaEvent_t* event : {&ready_, &done_}) {
      check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "create an event");
    }
  }

  ~AsyncChannel() override {
    cudaStreamSynchronize(side_);
    cudaEventDestroy(ready_);
    cudaEventDestroy(done_);
    cudaStreamDestroy(side_);
  }

  void update(Update update) override {
    Call call(device_);
    // A graph must end with no work left outside it, so it keeps the update in line.
    if (is_capturing(call.stream)) return SyncChannel::update(std::move(update));
    const std::lock_guard lock(mutex_);
    if (pending_.size() >= kMostPending) retire(call);
    const UpdateLaunch launch(context(call, *update.tables), update.step, true);
    pending_.push_back({call.stream, update.tables, call.tensors});
    check(cudaEventRecord(ready_, call.stream), "record an event");
    check(cudaStreamWaitEvent(side_, ready_, 0), "wait for an event");
    launch.finish(side_);
    check(cudaEventRecord(done_, side_), "record an event");
    call.finish();
  }

 private:
  // An update that may still run, and the memory that it uses, allocated on `stream`.
  struct Pending {
    cudaStream_t stream;
    std::shared_ptr<const TableSet> tables;
    Tensors tensors;
  };
  static constexpr size_t kMostPending = 4;

  void follow_updates(Call& call) override {
    const bool capturing = is_capturing(call.stream);
    const std::lock_guard lock(mutex_);
    // In a graph, this waits at each replay for whichever eager update came last.
    check(cudaStreamWaitEvent(call.stream, done_, capturing ? cudaEventWaitExternal : 0),
          "wait for an event");
    if (!capturing) retire(call);
  }

  // torch reuses freed memory in the order of its own stream, so that stream waits first.
  void retire(Call& call) {
    for (const Pending& pending : pending_) {
      check(cudaStreamWaitEvent(pending.stream, done_, 0), "wait for an event");
    }
    if (!pending_.empty()) call.finish();
    pending_.clear();
  }

  cudaStream_t side_;
  cudaEvent_t ready_, done_;
  std::vector<Pending> pending_;
};

template <class ChannelType>
class CudaBackend : public Backend {
 public:
  explicit CudaBackend(const Kernels& kernels) : kernels_(kernels) {}

  std::shared_ptr<Channel> open(Device device, std::vector<std::string> names) override {
    const Call call(device);
    if (is_capturing(call.stream)) {
      throw std::runtime_error(
          "the first lookup cannot be captured in a CUDA graph; run one before");
    }
    return std::make_shared<ChannelType>(kernels_, call, std::move(names));
  }

 private:
  const Kernels& kernels_;
};

}  // namespace

Backend* sync_backend(const Kernels& kernels) { return new CudaBackend<SyncChannel>(kernels); }
Backend* async_backend(const Kernels& kernels) { return new CudaBackend<AsyncChannel>(kernels); }

}  // namespace tbegen::cuda
