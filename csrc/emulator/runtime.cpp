// The runtime API: streams of deferred work, events, launch limits and errors.
#include <emulator.h>
#include <pthread.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "internal.h"

using namespace tbegen::emulator;

struct CUstream_st {
  std::deque<std::function<void()>> pending;
  uint64_t issued = 0;
  bool destroyed = false;
};

// Stands for the first `position` pieces of a stream's work.
struct CUevent_st {
  std::shared_ptr<CUstream_st> stream;
  uint64_t position = 0;
};

namespace {

struct Device {
  std::mutex mutex;
  // The first is the null stream. A destroyed stream stays until its work has run.
  std::vector<std::shared_ptr<CUstream_st>> streams{std::make_shared<CUstream_st>()};
  std::map<cudaEvent_t, std::unique_ptr<CUevent_st>> events;
  std::map<uintptr_t, size_t> pinned;
  Fault fault;
  std::set<std::string> messages;  // Kept, because callers hold pointers to them.
  std::map<cudaError_t, const char*> latest_message;
};

// Never destroyed, so that exit handlers and other threads may use it to the end.
Device& device() {
  static Device* const instance = new Device;
  return *instance;
}

// A child must not inherit the lock from a thread that it lacks.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { device().mutex.lock(); }, [] { device().mutex.unlock(); },
                   [] { device().mutex.unlock(); });

thread_local cudaError_t last_error = cudaSuccess;

struct Lock : std::lock_guard<std::mutex> {
  Lock() : lock_guard(device().mutex) {}
};

// The functions from here to the end of the namespace need the lock.

cudaError_t record(cudaError_t code, const std::string& message) {
  device().latest_message[code] = device().messages.insert(message).first->c_str();
  return last_error = code;
}

cudaError_t invalid_handle() {
  return record(cudaErrorInvalidResourceHandle, "the stream or event is destroyed or unknown");
}

std::shared_ptr<CUstream_st> find(cudaStream_t handle) {
  for (const auto& stream : device().streams) {
    if (!handle || (stream.get() == handle && !stream->destroyed)) return stream;
  }
  return nullptr;
}

cudaError_t push(cudaStream_t handle, std::function<void()> work) {
  const auto stream = find(handle);
  if (!stream) return invalid_handle();
  stream->pending.push_back(std::move(work));
  ++stream->issued;
  return cudaSuccess;
}

void run_until(CUstream_st& stream, uint64_t position) {
  while (stream.issued - stream.pending.size() < position && !device().fault.code) {
    const auto work = std::move(stream.pending.front());
    stream.pending.pop_front();
    work();
  }
}

void forget_finished_streams() {
  auto& streams = device().streams;
  const auto finished = [](const auto& s) { return s->destroyed && s->pending.empty(); };
  streams.erase(std::remove_if(streams.begin(), streams.end(), finished), streams.end());
}

cudaError_t end_synchronisation() {
  const Fault fault = std::exchange(device().fault, {});
  if (fault.code) {
    // Later work would take what the stopped kernel left unwritten for indices.
    for (const auto& stream : device().streams) stream->pending.clear();
  }
  forget_finished_streams();
  return fault.code ? record(fault.code, fault.message) : cudaSuccess;
}

const char* setting(const char* name) {
  const char* const value = std::getenv(name);
  return value && *value ? value : nullptr;
}

void note_wait(const char* what) {
  if (const char* path = setting("TBEGEN_EMULATOR_WAITS")) {
    std::ofstream(path, std::ios::app) << what << '\n';
  }
}

bool is_pinned(const void* memory) {
  const auto& pinned = device().pinned;
  auto block = pinned.upper_bound(uintptr_t(memory));
  if (block == pinned.begin()) return false;
  --block;
  return uintptr_t(memory) - block->first < block->second;
}

}  // namespace

namespace tbegen::emulator {

void poison(void* memory, size_t bytes) {
  auto* out = static_cast<unsigned char*>(memory);
  for (size_t i = 0; i < bytes && i < 2; ++i) out[i] = uintptr_t(out + i) % 2 ? 0x7f : 0xff;
  for (size_t done = 2; done < bytes; done *= 2) {
    std::memcpy(out + done, out, std::min(done, bytes - done));
  }
}

cudaError_t fail(cudaError_t code, const std::string& message) {
  Lock lock;
  return record(code, message);
}

void trace(cudaStream_t stream, const char* what, size_t bytes) {
  if (const char* path = setting("TBEGEN_EMULATOR_TRACE")) {
    std::ofstream(path, std::ios::app)
        << (stream ? "side " : "main ") << what << ' ' << bytes << '\n';
  }
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  Lock lock;
  return push(stream, std::move(work));
}

cudaError_t finish(cudaStream_t handle) {
  Lock lock;
  const auto stream = find(handle);
  if (!stream) return invalid_handle();
  run_until(*stream, stream->issued);
  return end_synchronisation();
}

cudaError_t launch(const cudaLaunchConfig_t& config, size_t parameter_bytes,
                   std::function<void()> kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  const auto within = [](dim3 d, dim3 most) {
    return d.x && d.y && d.z && d.x <= most.x && d.y <= most.y && d.z <= most.z;
  };
  if (!within(grid, {0x7fffffff, 65535, 65535})) {
    return fail(cudaErrorInvalidConfiguration,
                "grid " + describe(grid) + " must be from (1, 1, 1) to (2147483647, 65535, 65535)");
  }
  if (!within(block, {1024, 1024, 64}) || block.x * block.y * block.z > 1024) {
    return fail(cudaErrorInvalidConfiguration,
                "block " + describe(block) + " must have 1 to 1024 threads, at most 64 along z");
  }
  if (parameter_bytes > 4096) {
    return fail(cudaErrorInvalidValue,
                std::to_string(parameter_bytes) + " bytes of kernel parameters exceed 4096");
  }
  if (config.dynamicSmemBytes > 48 << 10) {
    return fail(cudaErrorInvalidValue,
                std::to_string(config.dynamicSmemBytes) + " bytes of shared memory exceed 49152");
  }
  if (config.numAttrs != 0)
    return fail(cudaErrorInvalidValue, "launch attributes are not emulated");

  uint64_t seed = 0;
  if (const char* text = setting("TBEGEN_EMULATOR_SEED")) {
    const auto parsed = std::from_chars(text, text + std::strlen(text), seed);
    if (parsed.ec != std::errc() || *parsed.ptr) {
      return fail(cudaErrorInvalidValue, std::string("TBEGEN_EMULATOR_SEED is '") + text +
                                             "': set it to a whole number below 2^64");
    }
  }
  trace(config.stream, "kernel", parameter_bytes);
  return enqueue(config.stream, [=, kernel = std::move(kernel)] {
    device().fault = run_grid(grid, block, seed, kernel);
  });
}

}  // namespace tbegen::emulator

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaSuccess) return "no error";
  Lock lock;
  const char* message = device().latest_message[error];
  return message ? message : "unknown error";
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaSetDevice(int index) {
  if (index == 0) return cudaSuccess;
  return fail(cudaErrorInvalidDevice, "the emulator has device 0, not " + std::to_string(index));
}

cudaError_t cudaDeviceSynchronize() {
  note_wait("device");
  Lock lock;
  for (const auto& stream : device().streams) run_until(*stream, stream->issued);
  return end_synchronisation();
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  if (posix_memalign(memory, 256, bytes) != 0) {
    return fail(cudaErrorMemoryAllocation, "cannot allocate " + std::to_string(bytes) + " bytes");
  }
  poison(*memory, bytes);
  Lock lock;
  device().pinned[uintptr_t(*memory)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned) {
  if (setting("TBEGEN_EMULATOR_NO_PINNING"))
    return fail(cudaErrorMemoryAllocation, "out of memory");
  Lock lock;
  if (!memory || !bytes || is_pinned(memory)) {
    return record(cudaErrorInvalidValue, "the memory is empty, or is registered already");
  }
  device().pinned[uintptr_t(memory)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  Lock lock;
  if (device().pinned.erase(uintptr_t(memory))) return cudaSuccess;
  return record(cudaErrorInvalidValue, "the memory is not registered");
}

cudaError_t cudaHostGetDevicePointer(void** mapped, void* memory, unsigned) {
  Lock lock;
  if (!is_pinned(memory)) return record(cudaErrorInvalidValue, "the memory is not pinned");
  *mapped = memory;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (!memory) return fail(cudaErrorInvalidValue, "cudaMemsetAsync got a null pointer");
  trace(stream, "fill", bytes);
  return enqueue(stream, [=] { std::memset(memory, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (!to || !from) return fail(cudaErrorInvalidValue, "cudaMemcpyAsync got a null pointer");
  trace(stream, "copy", bytes);
  Lock lock;
  if (kind == cudaMemcpyHostToDevice && !is_pinned(from)) {
    // CUDA stages pageable memory before it returns, so the caller may reuse it at once.
    std::string staged(static_cast<const char*>(from), bytes);
    return push(stream, [=, staged = std::move(staged)] { std::memcpy(to, staged.data(), bytes); });
  }
  return push(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  Lock lock;
  *stream = device().streams.emplace_back(std::make_shared<CUstream_st>()).get();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  Lock lock;
  if (!handle || !find(handle)) return invalid_handle();
  handle->destroyed = true;
  forget_finished_streams();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  note_wait("stream");
  return finish(handle);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock;
  if (!device().events.count(event)) return invalid_handle();
  if (setting("TBEGEN_EMULATOR_NO_EVENTS")) return cudaSuccess;
  return push(stream, [recorded = *event] {
    if (recorded.stream) run_until(*recorded.stream, recorded.position);
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status,
                                     unsigned long long*) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  Lock lock;
  *event = new CUevent_st;
  device().events[*event].reset(*event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Lock lock;
  const auto stream = find(handle);
  if (!stream || !device().events.count(event)) return invalid_handle();
  *event = {stream, stream->issued};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Lock lock;
  return device().events.erase(event) ? cudaSuccess : invalid_handle();
}
