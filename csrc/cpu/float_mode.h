// How floats round, and whether denormals are flushed. Each thread has a mode of its own, and
// torch.set_flush_denormal sets only the caller's, so work that changes thread takes it along.
#pragma once

#include <cfenv>

namespace tbegen::cpu {

// That of the thread which makes it.
class FloatMode {
 public:
  FloatMode() { std::fegetenv(&environment_); }

  template <class F>
  void run(F&& f) const {
    struct Restore {
      FloatMode own;
      ~Restore() { std::fesetenv(&own.environment_); }
    } restore;
    std::fesetenv(&environment_);
    f();
  }

 private:
  std::fenv_t environment_;
};

}  // namespace tbegen::cpu
