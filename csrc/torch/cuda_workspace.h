// The scratch memory of an update, which carries its plan from the lookup to the backward and is
// then used for the next.
#pragma once

#include <list>

#include "cuda/update.h"
#include "torch/cuda_call.h"

namespace tbegen::cuda {

// The calls of a step come in this order, on any streams.
class Workspace {
 public:
  // Reads the ids, on the call's stream.
  void list(Call&, const Context&, const Listing&);
  void sort(cudaStream_t);
  // As `UpdateLaunch::begin`.
  void begin(const Context&, const std::vector<Table>&, const Step&, const Sources&);
  // Sorts first, if that has not been done.
  void finish(cudaStream_t);
  // In place of `sort` and `finish`, as `UpdateLaunch::measure`.
  void measure(const Context&, double order, float* result);

  // The stream's later work waits for all that uses this memory.
  void hold(cudaStream_t) const;
  // Hands the memory to the call, which frees it.
  void give_up_memory(Call&);

  // The plan waits here for the update of this batch.
  void keep_plan_for(const Batch&);
  bool has_plan_for(const Batch&) const;

  unsigned long long capture = 0;
  int64_t ticket = 0;  // of the lookup whose plan waits here

 private:
  const uint8_t* frozen_flags(const std::vector<bool>& frozen, cudaStream_t);

  std::optional<Tensor> memory_;
  size_t bytes_ = 0;
  cudaStream_t allocated_on_ = nullptr;
  uint8_t* flags_ = nullptr;
  std::vector<bool> flagged_;  // what `flags_` holds

  std::optional<UpdateLaunch> launch_;
  int64_t value_count_ = 0;
  std::vector<int> own_tables_;  // of the planned batch's segments, if it has its own layout
  bool is_sorted_ = false;
  Mark read_;  // after the last launch that reads the caller's tensors
  Mark used_;  // after the sort, or the update
};

// One workspace serves a steady loop. Lookups that wait for their backward keep theirs, up to a
// few; then the oldest plan is dropped, and its update plans again.
//
// A graph replays with the addresses that it captured, so it has workspaces of its own, and uses no
// plan from outside it.
class Workspaces {
 public:
  Workspace& take(const Call&);
  // The workspace in which the step's lookup left its plan, or null. No plan is found twice.
  Workspace* claim(const Call&, const Step&);
  // After the step's update. Frees the others that are idle, or whose lookups came before the
  // step's and so have most likely been abandoned.
  void give_back(Call&, const Step&, Workspace&);
  void forget_plans();

 private:
  std::list<Workspace> workspaces_;  // the last to be taken comes last
};

}  // namespace tbegen::cuda
