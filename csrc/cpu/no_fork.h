// A forked child has none of the other threads, so a lock that one of them held would stay locked,
// and its update half made.
#pragma once

namespace tbegen::cpu {

// A fork waits until none of these exists. They do not nest. The forking thread holds the GIL, so
// do not free a tensor or wait for the worker while one exists.
class NoFork {
 public:
  NoFork();
  ~NoFork();
  NoFork(const NoFork&) = delete;
  NoFork& operator=(const NoFork&) = delete;
};

}  // namespace tbegen::cpu
