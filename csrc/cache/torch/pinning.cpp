#include "cache/torch/pinning.h"

#include <map>
#include <mutex>

#include "cuda/launch.h"

namespace tbegen::cache {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<void*, int> users;  // of what this library has registered
};

Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

void release(void* memory) {
  const std::lock_guard lock(registry().mutex);
  if (--registry().users[memory]) return;
  registry().users.erase(memory);
  if (cudaHostUnregister(memory) != cudaSuccess) cudaGetLastError();
}

// Null for memory that its owner has pinned.
std::shared_ptr<void> register_memory(void* memory, size_t bytes) {
  const std::lock_guard lock(registry().mutex);
  if (!registry().users.count(memory)) {
    void* mapped;
    if (cudaHostGetDevicePointer(&mapped, memory, 0) == cudaSuccess) return nullptr;
    const cudaError_t status =
        cudaHostRegister(memory, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable);
    cudaGetLastError();
    if (status != cudaSuccess) {
      throw std::runtime_error(message(
          "host memory cannot be pinned: CUDA says \"", cudaGetErrorString(status), "\" for ",
          bytes,
          " bytes of tables. They are unchanged; free host memory, raise the limit on locked "
          "memory (ulimit -l), and keep them out of files that are mapped into memory"));
    }
  }
  ++registry().users[memory];
  return {memory, release};
}

}  // namespace

Pinned::Pinned(const Tensor& tensor) : tensor_(tensor) {
  if (!device_of(tensor).is_cpu() || !tensor.is_contiguous() || !storage_covers(tensor)) {
    refuse("a table in host memory is ", summary_of(tensor), "; it must be contiguous, on the cpu");
  }
  if (tensor.numel() == 0) return;
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  const int64_t offset = tensor.storage_offset() * tensor.element_size();
  char* const start = static_cast<char*>(tensor.data_ptr()) - offset;
  registration_ = register_memory(start, bytes);
  void* mapped;
  cuda::check(cudaHostGetDevicePointer(&mapped, start, 0), "map host memory");
  address_ = static_cast<char*>(mapped) + offset;
}

}  // namespace tbegen::cache
