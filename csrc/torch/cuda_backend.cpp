#include <mutex>
#include <numeric>

#include "cuda/describe.h"
#include "cuda/lookup.h"
#include "torch/backend.h"
#include "torch/cuda_faults.h"
#include "torch/cuda_workspace.h"

namespace tbegen::cuda {
namespace {

// A plan's few blocks must get in between a lookup's many.
constexpr int kPlanPriority = -1;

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

Capacity capacity_of(const Kernels& kernels, Device device) {
  int multiprocessors, blocks = 0;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device.index),
        "query the device");
  if (kernels.update_rows) {
    const void* const kernel = reinterpret_cast<const void*>(kernels.update_rows);
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kBlock, 0),
          "load the kernels");
  }
  return {multiprocessors, multiprocessors * blocks};
}

class SyncChannel : public Channel {
 public:
  SyncChannel(const Kernels& kernels, const Call& call, std::vector<std::string> names)
      : device_(call.device),
        kernels_(kernels),
        capacity_(capacity_of(kernels, device_)),
        faults_(device_, call.stream, std::move(names)) {}

  // The descriptors keep their address, which captured graphs hold.
  void bind(const TableSet& set) override {
    Call call(device_);
    if (call.is_capturing) {
      throw std::runtime_error(
          "the tables' memory has moved, and the first lookup after that cannot be captured in a "
          "CUDA graph; run one before");
    }
    const std::lock_guard lock(mutex_);
    if (bound_) check(cudaDeviceSynchronize(), "finish its work");
    workspaces_.forget_plans();
    Context context = bare_context(call, set);
    context.allocate = [&](size_t bytes) {
      if (!descriptor_memory_) descriptor_memory_ = allocate_bytes(bytes, device_);
      return descriptor_memory_->data_ptr();
    };
    bound_ = describe(context, set);
    faults_.serve_tables(set.tables.size(), call.stream);
    check(cudaStreamSynchronize(call.stream), "describe the tables");  // for other streams
  }

  void forward(const TableSet& set, const Batch& batch, int64_t* skipped) override {
    Call call(device_);
    if (faults_.has_fault() && !call.is_capturing) wait();
    platform::mark_uninitialised(
        batch.values, batch.value_count * size_of(set.library.output_dtype), call.stream);
    if (batch.winners) {
      platform::mark_uninitialised(batch.winners, batch.value_count * sizeof(int32_t), call.stream);
    }
    const std::lock_guard lock(mutex_);
    const Context context = context_for(call, set);
    Workspace* const workspace = batch.ticket && plans_ahead_ ? &workspaces_.take(call) : nullptr;
    const BatchArgs described = describe_batch(context, batch);
    if (workspace) workspace->list(call, context, {{described}, {0}});
    follow_updates(call);
    launch_forward(context, described, skipped);
    if (workspace) {
      workspace->sort((call.is_capturing ? captured_planner_ : planner_).get());
      workspace->keep_plan_for(batch);
      // A graph must end with no work left outside it, and may hold no backward.
      if (call.is_capturing) workspace->hold(call.stream);
    }
    call.finish();
  }

  void sample_weight_gradient(const TableSet& set, const Batch& batch, float* result) override {
    Call call(device_);
    const std::lock_guard lock(mutex_);
    follow_updates(call);
    const Context context = context_for(call, set);
    launch_sample_weight_gradient(context, describe_batch(context, batch), result);
    call.finish();
  }

  void update(Update update) override {
    Call call(device_);
    const std::lock_guard lock(mutex_);
    run_update(call, update, call.stream);
    call.finish();
  }

  // The stream orders the first part of an update before whatever the caller does next.
  Copies update_copies() const override { return {}; }

  void norms(const Update& update, double order, float* result) override {
    if (!kernels_.measure_rows) refuse("norms need a library that has no optimizer");
    Call call(device_);
    const std::lock_guard lock(mutex_);
    const Context context = context_for(call, *update.tables);
    Workspace& workspace = begin(call, context, update, false);
    workspace.measure(context, order, result);
    workspaces_.give_back(call, update.step, workspace);
    call.finish();
  }

  void follow() override {
    Call call(device_);
    const std::lock_guard lock(mutex_);
    follow_updates(call);
    call.finish();
  }

  void wait() override {
    Call call(device_);
    if (call.is_capturing) {
      throw std::runtime_error(
          "flush() waits for the device, so it cannot be captured in a CUDA graph; call it after "
          "the replay");
    }
    const std::lock_guard lock(mutex_);
    follow_updates(call);
    check(cudaDeviceSynchronize(), "finish its work");
    faults_.raise(call.stream);
  }

 protected:
  // Makes the call's stream wait for updates that run elsewhere.
  virtual void follow_updates(Call&) {}

  // What reads the caller's tensors goes to the call's stream, and the rest to `stream`.
  void run_update(Call& call, const Update& update, cudaStream_t stream) {
    const Step& step = update.step;
    const Context context = context_for(call, *update.tables);
    // The next step is likely to be the same, and these could not use their lookups' plans.
    plans_ahead_ = step.batches.size() == 1 && step.batches[0].ticket;
    Workspace& workspace = begin(call, context, update, stream != call.stream);
    workspace.finish(stream);
    workspaces_.give_back(call, step, workspace);
  }

  const Device device_;
  std::mutex mutex_;  // two threads' launches must not interleave

 private:
  static Descriptors describe(const Context& context, const TableSet& set) {
    require_alignment(set);
    return describe_tables(context, set.tables, set.feature_tables);
  }

  Context bare_context(Call& call, const TableSet& set) const {
    const auto allocate = [&call](size_t bytes) { return call.allocate(bytes); };
    return {set.library, kernels_, capacity_, {}, faults_.sink(), call.stream, allocate};
  }

  // The public ops bind nothing, so each of their calls uploads its descriptors.
  Context context_for(Call& call, const TableSet& set) const {
    Context context = bare_context(call, set);
    context.descriptors = bound_ ? *bound_ : describe(context, set);
    return context;
  }

  // Takes the plan that the step's lookup made, or lists the ids now.
  Workspace& begin(Call& call, const Context& context, const Update& update, bool copy_gradient) {
    const Step& step = update.step;
    const Sources sources(context.library, step.batches, copy_gradient);
    Workspace* workspace = workspaces_.claim(call, step);
    if (!workspace) {
      workspace = &workspaces_.take(call);
      workspace->list(call, context,
                      {describe_batches(context, step.batches), sources.starts(),
                       bool(step.rules & kWasChecked)});
    }
    workspace->begin(context, update.tables->tables, step, sources);
    return *workspace;
  }

  const Kernels& kernels_;
  const Capacity capacity_;
  FaultLog faults_;
  std::optional<Tensor> descriptor_memory_;
  std::optional<Descriptors> bound_;
  Workspaces workspaces_;
  bool plans_ahead_ = true;
  // Last, so that their work has finished before the memory above is freed. A stream that has
  // joined a capture stays in it to its end, so captures have their own.
  SideStream planner_{kPlanPriority}, captured_planner_{kPlanPriority};
};

class AsyncChannel : public SyncChannel {
 public:
  using SyncChannel::SyncChannel;

  void update(Update update) override {
    Call call(device_);
    const std::lock_guard lock(mutex_);
    if (call.is_capturing) {
      // A graph must end with no work left outside it, so it keeps the update in line.
      run_update(call, update, call.stream);
    } else {
      if (pending_.size() >= kMostPending) retire(call);
      run_update(call, update, updater_.get());
      pending_.push_back({call.stream, update.tables, call.tensors});
      done_.set(updater_.get());
    }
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
    if (call.is_capturing) return done_.hold_replays(call.stream);
    done_.hold(call.stream);
    retire(call);
  }

  // torch reuses freed memory in the order of its own stream, so that stream waits first.
  void retire(Call& call) {
    for (const Pending& pending : pending_) done_.hold(pending.stream);
    if (!pending_.empty()) call.finish();
    pending_.clear();
  }

  Mark done_;
  std::vector<Pending> pending_;
  SideStream updater_{0};
};

template <class ChannelType>
class CudaBackend : public Backend {
 public:
  explicit CudaBackend(const Kernels& kernels) : kernels_(kernels) {}

  std::shared_ptr<Channel> open(Device device, std::vector<std::string> names) override {
    const Call call(device);
    if (call.is_capturing) {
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
