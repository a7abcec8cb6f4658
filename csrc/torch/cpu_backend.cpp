#include <atomic>
#include <mutex>
#include <shared_mutex>

#include "cpu/lookup.h"
#include "cpu/no_fork.h"
#include "cpu/norms.h"
#include "cpu/update.h"
#include "cpu/worker.h"
#include "torch/backend.h"

namespace tbegen::cpu {
namespace {

void require_features([[maybe_unused]] int required) {
#if defined(__x86_64__)
#define TBEGEN_REQUIRE(bit, name)                                                            \
  if ((required >> bit & 1) && !__builtin_cpu_supports(name)) {                              \
    throw std::runtime_error("this library was built for a processor with " name             \
                             ", which this one lacks; build it again here, or with a lower " \
                             "TBEGEN_MARCH");                                                \
  }
  TBEGEN_X86_FEATURES(TBEGEN_REQUIRE)
#undef TBEGEN_REQUIRE
#endif
}

class SyncChannel : public Channel {
 public:
  explicit SyncChannel(const Kernels& kernels) : kernels_(kernels) {}

  void forward(const TableSet& set, const Batch& batch, int64_t* skipped) override {
    const auto lock = lock_for_reading();
    const int64_t count = run_forward(context(set), batch);
    if (count && skipped) __atomic_fetch_add(skipped, count, __ATOMIC_RELAXED);
  }

  void sample_weight_gradient(const TableSet& set, const Batch& batch, float* result) override {
    const auto lock = lock_for_reading();
    run_sample_weight_gradient(context(set), batch, result);
  }

  void update(Update update) override { apply(update); }

  void norms(const Update& update, double order, float* result) override {
    const NoFork no_fork;
    const std::lock_guard gate(gate_);
    run_norms(context(*update.tables), update.step, workspace_, order, result);
  }

  Copies update_copies() const override { return {}; }
  void follow() override { wait(); }
  void wait() override {}

 protected:
  void apply(const Update& update) {
    for (const Hyperparameter& value : update.step.hyperparameters) {
      if (value.data) refuse("the CPU kernels take hyperparameters as numbers, not tensors");
    }
    const NoFork no_fork;
    const std::lock_guard gate(gate_);
    const std::lock_guard lock(tables_);
    run_update(context(*update.tables), update.step, workspace_);
  }

 private:
  Context context(const TableSet& set) const {
    return {set.library, kernels_, set.tables, set.arguments.names};
  }

  struct Reading {
    NoFork no_fork;
    std::shared_lock<std::shared_mutex> tables;
  };

  Reading lock_for_reading() {
    wait();
    return {{}, [&] {
              const std::lock_guard gate(gate_);
              return std::shared_lock(tables_);
            }()};
  }

  const Kernels& kernels_;
  std::shared_mutex tables_;  // so that no lookup sees half an update
  std::mutex gate_;           // guards the workspace, and keeps lookups from starving an update
  Workspace workspace_;
};

class AsyncChannel : public SyncChannel, public std::enable_shared_from_this<AsyncChannel> {
 public:
  using SyncChannel::SyncChannel;

  void update(Update update) override {
    const uint64_t ticket =
        worker::submit(std::make_unique<Job>(shared_from_this(), std::move(update)));
    const NoFork no_fork;
    const std::lock_guard lock(mutex_);
    last_ticket_ = std::max(last_ticket_.load(), ticket);
  }

  Copies update_copies() const override { return {true, true}; }

  void wait() override {
    if (last_ticket_ == 0) return;
    worker::wait_for(last_ticket_);
    const NoFork no_fork;
    const std::lock_guard lock(mutex_);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  struct Job : worker::Job {
    Job(std::shared_ptr<AsyncChannel> channel, Update update)
        : channel(std::move(channel)), update(std::move(update)) {}

    void run() noexcept override {
      try {
        channel->apply(update);
      } catch (...) {
        const std::lock_guard lock(channel->mutex_);
        if (!channel->error_) channel->error_ = std::current_exception();
      }
    }

    std::shared_ptr<AsyncChannel> channel;
    Update update;
  };

  std::mutex mutex_;
  std::atomic<uint64_t> last_ticket_{0};
  std::exception_ptr error_;
};

template <class ChannelType>
class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const Kernels& kernels) : kernels_(kernels) {}

  std::shared_ptr<Channel> open(Device, std::vector<std::string>) override {
    require_features(kernels_.required_features);
    return std::make_shared<ChannelType>(kernels_);
  }

 private:
  const Kernels& kernels_;
};

}  // namespace

Backend* sync_backend(const Kernels& kernels) { return new CpuBackend<SyncChannel>(kernels); }
Backend* async_backend(const Kernels& kernels) { return new CpuBackend<AsyncChannel>(kernels); }

}  // namespace tbegen::cpu
