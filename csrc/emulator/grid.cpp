// Runs a kernel. Blocks run one after another, and each thread runs until it exits or must wait.
// A warp gets as far ahead of the others as it can, which is what exposes a missing barrier.
#include <emulator.h>
#include <link.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <utility>
#include <vector>

#include "fibre.h"
#include "internal.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace tbegen::emulator {
namespace {

constexpr unsigned kMaxThreads = 1024, kLanes = warpSize, kVote = ~0u;

// __shared__ variables are thread_local, which gathers them, even those of templates, in this
// library's thread-local segment. A launch borrows the whole segment, and restores it at the end.
class SharedMemory {
 public:
  SharedMemory() {
    static thread_local char member;
    start_ = &member;
    dl_iterate_phdr(widen_to_segment, this);
    saved_.assign(start_, start_ + bytes_);
  }
  ~SharedMemory() { std::copy(saved_.begin(), saved_.end(), start_); }
  void poison() { emulator::poison(start_, bytes_); }

 private:
  static int widen_to_segment(dl_phdr_info* library, size_t, void* argument) {
    auto& self = *static_cast<SharedMemory*>(argument);
    const uintptr_t offset = uintptr_t(self.start_) - uintptr_t(library->dlpi_tls_data);
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      if (library->dlpi_phdr[i].p_type == PT_TLS && offset < library->dlpi_phdr[i].p_memsz) {
        self.start_ = static_cast<char*>(library->dlpi_tls_data);
        self.bytes_ = library->dlpi_phdr[i].p_memsz;
        return 1;
      }
    }
    return 0;
  }

  char* start_;
  size_t bytes_ = 0;
  std::vector<char> saved_;
};

// SplitMix64, so that a seed means one order with any standard library.
struct Random {
  uint64_t state;

  uint64_t below(uint64_t bound) {
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return uint64_t(__uint128_t(z ^ z >> 31) * bound >> 64);
  }
};

// One call of a collective. Threads meet only if theirs are equal.
struct Call {
  Collective kind;
  unsigned mask;
  Site site;

  bool operator==(const Call& other) const {
    return kind == other.kind && mask == other.mask && site.line == other.site.line &&
           (site.file == other.site.file || std::strcmp(site.file, other.site.file) == 0);
  }
};

struct Thread {
  uint3 index;
  Fibre* fibre;  // Null before the thread starts and after it exits.
  Call call;
  unsigned source;  // The lane that it reads, or kVote.
  uint64_t sent, received;
};

std::string hex(uint64_t value) {
  char text[20];
  std::snprintf(text, sizeof text, "0x%08llx", static_cast<unsigned long long>(value));
  return text;
}

std::string describe(Site site) { return site.file + (":" + std::to_string(site.line)); }

std::string describe(const Call& call) {
  static const char* const names[] = {"__shfl_sync",      "__shfl_xor_sync", "__shfl_up_sync",
                                      "__shfl_down_sync", "__ballot_sync",   "__any_sync",
                                      "__all_sync",       "__syncwarp",      "__syncthreads"};
  const bool masked = call.kind != Collective::syncthreads;
  return names[int(call.kind)] + (masked ? " with mask " + hex(call.mask) : "") + " at " +
         describe(call.site);
}

std::string describe(uint3 index) { return emulator::describe(dim3(index.x, index.y, index.z)); }

uint3 unflatten(uint64_t i, dim3 shape) {
  return {unsigned(i % shape.x), unsigned(i / shape.x % shape.y), unsigned(i / shape.x / shape.y)};
}

class Scheduler {
 public:
  Fault run(uint64_t seed, const std::function<void()>& kernel);
  uint64_t meet_warp(const Call& call, uint64_t value, unsigned source);
  void meet_block(const Call& call);
  unsigned lane() const { return running_ % kLanes; }

  // Abandons the kernel. The message is built and freed first, as this stack is never unwound.
  template <class Message>
  [[noreturn]] __attribute__((noinline, cold)) void stop(cudaError_t code, Message message) {
    record(code, message());
    threads_[running_].fibre->switch_to(host_);
    __builtin_unreachable();
  }

 private:
  static void fibre_main();
  void run_block();
  void wake_lanes(unsigned warp, unsigned mask);
  void wake_block();
  void run_next(Fibre& self);
  Fibre* idle_fibre();
  void record(cudaError_t code, const std::string& what);
  void record_deadlock();

  // Puts `value` at a random place among the first `count` + 1 of `items`.
  void shuffle_in(unsigned* items, unsigned count, unsigned value) {
    items[count] = value;
    std::swap(items[count], items[random_.below(count + 1)]);
  }

  const std::function<void()>* kernel_;
  Random random_;
  Fault fault_;
  Thread threads_[kMaxThreads];
  unsigned thread_count_, running_, exited_, at_barrier_;
  unsigned waiting_lanes_[kMaxThreads / kLanes];
  unsigned ready_[kMaxThreads], ready_count_;  // A stack of threads that can run.
  Fibre host_;
  std::vector<Fibre*> fibres_, idle_;
};

Scheduler* scheduler;  // Never freed: a kernel may still be running while the process exits.

Fault Scheduler::run(uint64_t seed, const std::function<void()>& kernel) {
  kernel_ = &kernel;
  random_ = {seed};
  thread_count_ = blockDim.x * blockDim.y * blockDim.z;
  for (unsigned i = 0; i < thread_count_; ++i)
    threads_[i] = {unflatten(i, blockDim), {}, {}, 0, 0, 0};

  // A stride that is coprime to the count visits every block once.
  const uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
  uint64_t block = random_.below(blocks), stride = random_.below(blocks);
  while (std::gcd(stride, blocks) != 1) ++stride;
  SharedMemory shared;
  for (uint64_t i = 0; i < blocks && !fault_.code; ++i, block = (block + stride) % blocks) {
    blockIdx = unflatten(block, gridDim);
    shared.poison();
    run_block();
  }
  if (fault_.code) {
    for (Fibre* fibre : fibres_) fibre->restart(fibre_main);
    idle_ = fibres_;
  }
  return std::exchange(fault_, {});
}

void Scheduler::run_block() {
  exited_ = at_barrier_ = ready_count_ = 0;
  std::fill(std::begin(waiting_lanes_), std::end(waiting_lanes_), 0);
  wake_block();
  run_next(host_);
  if (!fault_.code && exited_ < thread_count_) record_deadlock();
}

void Scheduler::fibre_main() {
  for (Scheduler& s = *scheduler;;) {
    (*s.kernel_)();
    ++s.exited_;
    Fibre* self = std::exchange(s.threads_[s.running_].fibre, nullptr);
    s.idle_.push_back(self);  // A thread that has yet to start takes it again, with no switch.
    s.run_next(*self);
  }
}

// Returns when `self` has a thread to run or, for the host, when no thread can run.
void Scheduler::run_next(Fibre& self) {
  Fibre* next = nullptr;
  if (ready_count_ > 0) {
    running_ = ready_[--ready_count_];
    Thread& thread = threads_[running_];
    threadIdx = thread.index;
    if (!thread.fibre) thread.fibre = idle_fibre();
    next = thread.fibre;
  }
  if (!next) next = &host_;
  if (next != &self) self.switch_to(*next);
}

Fibre* Scheduler::idle_fibre() {
  if (!idle_.empty()) {
    Fibre* fibre = idle_.back();
    idle_.pop_back();
    return fibre;
  }
  Fibre* fibre = Fibre::create();
  if (!fibre) {
    record(cudaErrorMemoryAllocation, "no memory for a thread's stack");
    return nullptr;
  }
  fibre->restart(fibre_main);
  return fibres_.emplace_back(fibre);
}

void Scheduler::wake_lanes(unsigned warp, unsigned mask) {
  unsigned count = 0;
  for (; mask; mask &= mask - 1) {
    shuffle_in(ready_ + ready_count_, count++, warp * kLanes + __builtin_ctz(mask));
  }
  ready_count_ += count;
}

void Scheduler::wake_block() {
  unsigned warps[kMaxThreads / kLanes], count = 0;
  for (; count * kLanes < thread_count_; ++count) shuffle_in(warps, count, count);
  for (unsigned i = 0; i < count; ++i) {
    const unsigned lanes = std::min(kLanes, thread_count_ - warps[i] * kLanes);
    wake_lanes(warps[i], ~0u >> (kLanes - lanes));
  }
}

uint64_t Scheduler::meet_warp(const Call& call, uint64_t value, unsigned source) {
  if (!(call.mask >> lane() & 1)) {
    stop(cudaErrorLaunchFailure, [&] { return describe(call) + " leaves out its own lane"; });
  }
  if (source != kVote && !(call.mask >> source & 1)) {
    stop(cudaErrorLaunchFailure, [&] {
      return describe(call) + " reads lane " + std::to_string(source) + ", outside the mask";
    });
  }
  Thread& self = threads_[running_];
  self.call = call;
  self.source = source;
  self.sent = value;

  // A named lane that waits at another call is no fault yet: that call may complete first.
  const unsigned warp = running_ / kLanes;
  Thread* lanes = threads_ + warp * kLanes;
  bool complete = ((waiting_lanes_[warp] |= 1u << lane()) & call.mask) == call.mask;
  unsigned ballot = 0;
  for (unsigned rest = call.mask; complete && rest; rest &= rest - 1) {
    const Thread& other = lanes[__builtin_ctz(rest)];
    complete = other.call == call;
    ballot |= unsigned(other.sent != 0) << __builtin_ctz(rest);
  }
  if (complete) {
    for (unsigned rest = call.mask; rest; rest &= rest - 1) {
      Thread& other = lanes[__builtin_ctz(rest)];
      other.received = source == kVote ? ballot : lanes[other.source].sent;
    }
    waiting_lanes_[warp] &= ~call.mask;
    wake_lanes(warp, call.mask);
  }
  run_next(*self.fibre);
  return self.received;
}

void Scheduler::meet_block(const Call& call) {
  Thread& self = threads_[running_];
  self.call = call;
  const auto same = [&](const Thread& other) { return other.call == call; };
  if (++at_barrier_ == thread_count_ && std::all_of(threads_, threads_ + thread_count_, same)) {
    at_barrier_ = 0;
    wake_block();
  }
  run_next(*self.fibre);
}

void Scheduler::record(cudaError_t code, const std::string& what) {
  fault_ = {code, "kernel fault in block " + describe(blockIdx) + ", thread " +
                      describe(threads_[running_].index) + ": " + what};
}

// Every thread has exited or waits. A stuck warp is reported first: it also holds up a barrier.
void Scheduler::record_deadlock() {
  const auto rank = [](const Thread& thread) {
    return !thread.fibre ? 2 : thread.call.kind == Collective::syncthreads;
  };
  const auto before = [&](const Thread& a, const Thread& b) { return rank(a) < rank(b); };
  running_ = unsigned(std::min_element(threads_, threads_ + thread_count_, before) - threads_);
  const Call& call = threads_[running_].call;
  const bool is_barrier = call.kind == Collective::syncthreads;

  unsigned absent = is_barrier ? 0 : running_ - lane();
  const auto named = [&](unsigned i) { return is_barrier || (call.mask >> i % kLanes & 1); };
  const auto arrived = [&](unsigned i) {
    return i < thread_count_ && threads_[i].fibre && threads_[i].call == call;
  };
  while (!named(absent) || arrived(absent)) ++absent;

  const std::string who = is_barrier ? "thread " + describe(threads_[absent].index)
                                     : "lane " + std::to_string(absent % kLanes);
  const std::string why = absent >= thread_count_   ? "is beyond the end of the block"
                          : !threads_[absent].fibre ? "has exited"
                                                    : "waits in " + describe(threads_[absent].call);
  record(cudaErrorLaunchFailure,
         "deadlock: divergent " + describe(call) + " needs " + who + ", which " + why);
}

}  // namespace

Fault run_grid(dim3 grid, dim3 block, uint64_t seed, const std::function<void()>& kernel) {
  if (!scheduler) scheduler = new Scheduler();
  forget_stores();
  gridDim = grid;
  blockDim = block;
  return scheduler->run(seed, kernel);
}

uint64_t shuffle_bits(Collective kind, unsigned mask, uint64_t bits, unsigned operand, int width,
                      Site site) {
  const Call call{kind, mask, site};
  if (width < 1 || width > warpSize || (width & (width - 1))) {
    scheduler->stop(cudaErrorLaunchFailure, [&] {
      return describe(call) + " has width " + std::to_string(width) + ", not a power of 2 up to 32";
    });
  }
  const int lane = int(scheduler->lane()), first = lane & -width, step = int(operand % kLanes);
  const int source = kind == Collective::shfl       ? first + (step & (width - 1))
                     : kind == Collective::shfl_xor ? lane ^ step
                     : kind == Collective::shfl_up  ? lane - step
                                                    : lane + step;
  // Beyond its group a lane reads itself, except that xor may reach into an earlier group.
  const bool in_range = source < first + width && (source >= first || kind == Collective::shfl_xor);
  return scheduler->meet_warp(call, bits, unsigned(in_range ? source : lane));
}

unsigned vote(Collective kind, unsigned mask, bool predicate, Site site) {
  return unsigned(scheduler->meet_warp({kind, mask, site}, predicate, kVote));
}

void barrier(Site site) { scheduler->meet_block({Collective::syncthreads, 0, site}); }

void stop_kernel(const char* what, Site site) {
  scheduler->stop(cudaErrorLaunchFailure, [&] { return what + (" at " + describe(site)); });
}

void misaligned(const void* address, size_t bytes, Site site) {
  scheduler->stop(cudaErrorMisalignedAddress, [&] {
    return "misaligned " + std::to_string(bytes) + "-byte access to " + hex(uintptr_t(address)) +
           " at " + describe(site);
  });
}

}  // namespace tbegen::emulator
