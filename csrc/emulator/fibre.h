// Stacks that take turns on one host thread, without a system call per switch.
#pragma once

#include <cstddef>

namespace tbegen::emulator {

class Fibre {
 public:
  // Stands for the stack of the host thread that switches away from it.
  Fibre() = default;

  // A fibre with a stack of its own, or null if memory ran out. It is never freed.
  static Fibre* create();

  // Forgets any suspended call: the next switch here calls `entry`, which must not return.
  void restart(void (*entry)());

  // Suspends this fibre, which must be the running one.
  void switch_to(Fibre& next);

 private:
  static void start();
  void finish_switch();

  void* stack_pointer_ = nullptr;
  void (*entry_)() = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void* sanitizer_stack_ = nullptr;
};

}  // namespace tbegen::emulator
