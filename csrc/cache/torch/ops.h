// How each part of the cache's library defines its ops, and keeps the objects that they refer to.
#pragma once

#include <torch/csrc/stable/library.h>

#include <map>
#include <memory>
#include <mutex>

#include "common/batch.h"

namespace tbegen::cache {

struct Op {
  const char* schema;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

// A static object of this type adds ops to the library's namespace. They take tensors of any
// device.
struct Ops {
  Ops(std::initializer_list<Op> ops) {
    TorchLibraryHandle definitions, kernels;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_library_init_fragment(TBEGEN_CACHE_NAMESPACE, __FILE__, __LINE__, &definitions));
    TORCH_ERROR_CODE_CHECK(aoti_torch_library_init_impl(
        TBEGEN_CACHE_NAMESPACE, "CompositeExplicitAutograd", __FILE__, __LINE__, &kernels));
    for (const Op& op : ops) {
      const std::string name(op.schema, std::strchr(op.schema, '('));
      TORCH_ERROR_CODE_CHECK(aoti_torch_library_def(definitions, op.schema));
      TORCH_ERROR_CODE_CHECK(
          torch_library_impl(kernels, name.c_str(), op.kernel, TORCH_ABI_VERSION));
    }
  }
};

// Objects by number. None is destroyed under the lock, because freeing a tensor may need the GIL.
template <class T>
class Handles {
 public:
  static int64_t add(std::shared_ptr<T> object) {
    const std::lock_guard lock(all().mutex);
    all().objects[++all().last] = object;
    return all().last;
  }

  static std::shared_ptr<T> get(int64_t handle) {
    const std::lock_guard lock(all().mutex);
    const auto found = all().objects.find(handle);
    if (found == all().objects.end()) refuse("nothing is open under handle ", handle);
    return found->second;
  }

  static void close(int64_t handle) {
    const std::shared_ptr<T> last = get(handle);
    const std::lock_guard lock(all().mutex);
    all().objects.erase(handle);
  }

 private:
  // Never destroyed: at exit, torch and Python may already be gone.
  static Handles& all() {
    static Handles* const instance = new Handles;
    return *instance;
  }

  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<T>> objects;
  int64_t last = 0;
};

}  // namespace tbegen::cache
