#include "torch/cuda_faults.h"

#include <mutex>

namespace tbegen::cuda {
namespace {

// Flags are reused rather than freed, because freeing pinned memory synchronises the device.
struct FlagPool {
  std::mutex mutex;
  std::vector<int*> spare;
};

FlagPool& flag_pool() {
  static FlagPool* const pool = new FlagPool;
  return *pool;
}

int* take_flag() {
  FlagPool& pool = flag_pool();
  const std::lock_guard lock(pool.mutex);
  if (pool.spare.empty()) {
    void* flag;
    check(cudaHostAlloc(&flag, sizeof(int), cudaHostAllocMapped | cudaHostAllocPortable),
          "allocate pinned memory");
    return static_cast<int*>(flag);
  }
  int* const flag = pool.spare.back();
  pool.spare.pop_back();
  return flag;
}

void clear(const Tensor& log, cudaStream_t stream) {
  check(cudaMemsetAsync(log.data_ptr(), 0, log.numel() * 8, stream), "clear the error log");
  check(cudaStreamSynchronize(stream), "clear the error log");
}

template <class T>
T read(const T* logged, cudaStream_t stream) {
  T value;
  check(cudaMemcpyAsync(&value, logged, sizeof value, cudaMemcpyDeviceToHost, stream),
        "read the error log");
  check(cudaStreamSynchronize(stream), "read the error log");
  return value;
}

}  // namespace

FaultLog::FaultLog(Device device, cudaStream_t stream, std::vector<std::string> names)
    : device_(device),
      names_(std::move(names)),
      faults_(allocate({sizeof(Faults) / 8}, Dtype::kInt64, device)),
      host_flag_(take_flag()) {
  *host_flag_ = 0;
  clear(faults_, stream);
}

FaultLog::~FaultLog() {
  const std::lock_guard lock(flag_pool().mutex);
  flag_pool().spare.push_back(host_flag_);
}

void FaultLog::serve_tables(size_t count, cudaStream_t stream) {
  if (refused_) return;
  refused_ = allocate({int64_t(count) + 1}, Dtype::kInt64, device_);
  clear(*refused_, stream);
}

FaultSink FaultLog::sink() const {
  return {static_cast<Faults*>(faults_.data_ptr()),
          refused_ ? static_cast<Rank*>(refused_->data_ptr()) : nullptr, host_flag_, nullptr};
}

void FaultLog::raise(cudaStream_t stream) {
  if (!has_fault()) return;
  const FaultSink logs = sink();
  const Faults faults = read(logs.faults, stream);
  const Rank first_table = refused_ ? read(logs.refused, stream) : 0;
  if (first_table && !faults.offset.claimed && !faults.id.claimed) {
    const int64_t table = with_rank(first_table);
    const int64_t id = with_rank(read(logs.refused + 1 + table, stream));
    *host_flag_ = 0;
    clear(*refused_, stream);
    throw_non_finite(table_name(names_, table), id, ". This was in an earlier step");
  }
  *host_flag_ = first_table != 0;  // a later call raises that
  clear(faults_, stream);
  const char* const note = ". This was in an earlier batch, whose update is dropped";
  // Offsets first: malformed ones can make good ids look bad.
  if (const Fault& fault = faults.offset; fault.claimed) {
    throw_bad_offset(fault.position, fault.value, fault.limit, note);
  }
  if (const Fault& fault = faults.id; fault.claimed) {
    throw_bad_id(table_name(names_, fault.table), fault.limit, fault.position, fault.value, note);
  }
}

}  // namespace tbegen::cuda
