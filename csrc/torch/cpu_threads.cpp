#include <pthread.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

#include "cpu/float_mode.h"
#include "cpu/threads.h"

namespace tbegen::cpu {
namespace {

// OpenMP's threads do not survive a fork, and waiting for them would hang the child.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

int available_threads() {
  uint32_t threads = 1;
  if (!forked) TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
  return int(threads);
}

void run_on_threads(int threads, void (*body)(void*, int), void* context) {
  auto run = [=, mode = FloatMode()](int64_t begin, int64_t end) {
    mode.run([&] {
      for (int64_t thread = begin; thread < end; ++thread) body(context, int(thread));
    });
  };
  const auto call = [](int64_t begin, int64_t end, void* f) {
    (*static_cast<decltype(run)*>(f))(begin, end);
  };
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, threads, 1, call, &run));
}

}  // namespace tbegen::cpu
