#include "fibre.h"

#include <sys/mman.h>

#include <algorithm>

// Null unless AddressSanitizer is in the process.
#define TBEGEN_WEAK extern "C" __attribute__((weak, visibility("default")))
TBEGEN_WEAK void __sanitizer_start_switch_fiber(void**, const void*, size_t);
TBEGEN_WEAK void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
TBEGEN_WEAK void __asan_unpoison_memory_region(const volatile void*, size_t);

// Pushes the callee-saved registers, stores the stack pointer in *save, and pops them from `load`.
extern "C" __attribute__((visibility("hidden"))) void tbegen_switch_stack(void** save, void* load);

// clang-format off
#if defined(__x86_64__)
constexpr int kFrameWords = 8, kReturnWord = 6;
#define TBEGEN_SWITCH_STACK                                                \
  "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"     \
  "mov %rsp, (%rdi); mov %rsi, %rsp\n"                                     \
  "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kReturnWord = 11;
#define TBEGEN_PAIRS(op)                                                             \
  op " x19, x20, [sp, 0]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n"    \
  op " x25, x26, [sp, 48]\n" op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n"   \
  op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" op " d12, d13, [sp, 128]\n"   \
  op " d14, d15, [sp, 144]\n"
#define TBEGEN_SWITCH_STACK                     \
  "sub sp, sp, 160\n" TBEGEN_PAIRS("stp")       \
  "mov x2, sp\n str x2, [x0]\n mov sp, x1\n"    \
  TBEGEN_PAIRS("ldp") "add sp, sp, 160\n"       \
  "mov x2, x30\n mov x30, xzr\n ret x2\n"
#else
#error "the CUDA emulator needs x86-64 or AArch64"
#endif
// clang-format on

asm(".pushsection .text\n.p2align 4\n"
    ".globl tbegen_switch_stack\n.hidden tbegen_switch_stack\n"
    ".type tbegen_switch_stack, %function\n"
    "tbegen_switch_stack:\n" TBEGEN_SWITCH_STACK ".popsection");

namespace tbegen::emulator {
namespace {

// More than the 512 KiB of local memory that CUDA allows a thread. There is no guard page: one for
// each thread of each library would use up the kernel's limit on mappings.
constexpr size_t kStackBytes = 640 << 10;

Fibre *leaving, *entering;

}  // namespace

Fibre* Fibre::create() {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED) return nullptr;
  madvise(stack, kStackBytes, MADV_NOHUGEPAGE);
  static size_t created = 0;
  auto* fibre = new Fibre;
  fibre->stack_ = stack;
  // Staggered, or the tops of all stacks would compete for the same few cache sets.
  fibre->stack_bytes_ = kStackBytes - created++ % 64 * 576;
  return fibre;
}

void Fibre::restart(void (*entry)()) {
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stack_, stack_bytes_);
  void** frame =
      static_cast<void**>(const_cast<void*>(stack_)) + stack_bytes_ / sizeof(void*) - kFrameWords;
  std::fill_n(frame, kFrameWords, nullptr);
  frame[kReturnWord] = reinterpret_cast<void*>(&start);
  stack_pointer_ = frame;
  entry_ = entry;
}

void Fibre::switch_to(Fibre& next) {
  leaving = this;
  entering = &next;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&sanitizer_stack_, next.stack_, next.stack_bytes_);
  }
  tbegen_switch_stack(&stack_pointer_, next.stack_pointer_);
  finish_switch();
}

void Fibre::start() {
  entering->finish_switch();
  entering->entry_();
}

void Fibre::finish_switch() {
  // This is also how the bounds of a host thread's stack become known.
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(sanitizer_stack_, &leaving->stack_, &leaving->stack_bytes_);
  }
}

}  // namespace tbegen::emulator
