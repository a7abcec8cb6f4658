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

}  // namespace

FaultLog::FaultLog(Device device, cudaStream_t stream, std::vector<std::string> names)
    : names_(std::move(names)),
      faults_(allocate({sizeof(Faults) / 8}, Dtype::kInt64, device)),
      host_flag_(take_flag()) {
  clear(stream);
}

FaultLog::~FaultLog() {
  const std::lock_guard lock(flag_pool().mutex);
  flag_pool().spare.push_back(host_flag_);
}

void FaultLog::clear(cudaStream_t stream) {
  *host_flag_ = 0;
  check(cudaMemsetAsync(faults_.data_ptr(), 0, sizeof(Faults), stream), "clear the error log");
  check(cudaStreamSynchronize(stream), "clear the error log");
}

void FaultLog::raise(cudaStream_t stream) {
  if (!has_fault()) return;
  Faults faults;
  check(cudaMemcpyAsync(&faults, faults_.data_ptr(), sizeof faults, cudaMemcpyDeviceToHost, stream),
        "read the error log");
  clear(stream);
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
