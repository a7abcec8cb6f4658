// How the stores' libraries meet Python's ctypes, which releases the GIL for each call.
#pragma once

#include <cstdint>
#include <cstdio>
#include <new>
#include <stdexcept>

#define TBEGEN_KV_API extern "C" __attribute__((visibility("default")))

namespace tbegen::kv {

// Every function takes one of these first.
struct Outcome {
  enum Kind : int64_t { kOk, kBadInput, kNoMemory, kFailed } kind;
  char message[2048];

  template <class F>
  auto of(F&& body) noexcept -> decltype(body()) {
    kind = kOk;
    try {
      return body();
    } catch (const std::invalid_argument& error) {
      set(kBadInput, error);
    } catch (const std::bad_alloc& error) {
      set(kNoMemory, error);
    } catch (const std::exception& error) {
      set(kFailed, error);
    }
    return decltype(body())();
  }

  void set(Kind failure, const std::exception& error) {
    kind = failure;
    std::snprintf(message, sizeof message, "%s", error.what());
  }
};

}  // namespace tbegen::kv
