#include "torch/cuda_workspace.h"

namespace tbegen::cuda {
namespace {

constexpr int kMostPlans = 4;

std::vector<int> own_tables_of(const Batch& batch) {
  std::vector<int> tables;
  if (!batch.has_own_layout) return tables;
  for (const Segment& segment : batch.segments) tables.push_back(segment.table);
  return tables;
}

}  // namespace

void Workspace::list(Call& call, const Context& context, const Listing& listing) {
  launch_.emplace(context, listing.batches);
  is_sorted_ = false;

  Carver needed;
  needed.take<uint8_t>(context.descriptors.table_count);
  const size_t flag_bytes = needed.bytes();
  launch_->place(needed);
  hold(call.stream);
  // With room to spare, since batches vary; but one huge batch does not keep its memory for ever.
  if (needed.bytes() > bytes_ || needed.bytes() < bytes_ / 4) {
    give_up_memory(call);
    const size_t bytes = needed.bytes() + needed.bytes() / 8;
    memory_ = allocate_bytes(bytes, call.device);
    bytes_ = bytes;
    allocated_on_ = call.stream;
  }
  Carver carver(memory_->data_ptr());
  flags_ = carver.take<uint8_t>(context.descriptors.table_count);
  launch_->place(carver);
  platform::mark_uninitialised(flags_ + flag_bytes, needed.bytes() - flag_bytes, call.stream);

  launch_->plan().list(context, listing);
  read_.set(call.stream);
}

void Workspace::sort(cudaStream_t stream) {
  read_.hold(stream);
  launch_->plan().sort(stream);
  used_.set(stream);
  is_sorted_ = true;
}

void Workspace::begin(const Context& context, const std::vector<Table>& tables, const Step& step,
                      const Sources& sources) {
  read_.hold(context.stream);
  launch_->begin(context, tables, step, sources, frozen_flags(step.frozen, context.stream));
  read_.set(context.stream);
}

void Workspace::finish(cudaStream_t stream) {
  if (!is_sorted_) sort(stream);
  hold(stream);
  launch_->finish(stream);
  used_.set(stream);
}

void Workspace::measure(const Context& context, double order, float* result) {
  sort(context.stream);
  launch_->measure(context, order, result);
  used_.set(context.stream);
}

void Workspace::hold(cudaStream_t stream) const {
  read_.hold(stream);
  used_.hold(stream);
}

void Workspace::give_up_memory(Call& call) {
  if (!memory_) return;
  hold(allocated_on_);  // torch reuses freed memory in the order of that stream
  call.tensors.push_back(*std::exchange(memory_, std::nullopt));
  bytes_ = 0;
  flagged_.clear();
}

void Workspace::keep_plan_for(const Batch& batch) {
  ticket = batch.ticket;
  value_count_ = batch.value_count;
  own_tables_ = own_tables_of(batch);
}

bool Workspace::has_plan_for(const Batch& batch) const {
  return ticket && ticket == batch.ticket && launch_->plan().count() == batch.ids &&
         value_count_ == batch.value_count && own_tables_ == own_tables_of(batch);
}

// A plan lists every table's rows, so that a table may be frozen after it was made.
const uint8_t* Workspace::frozen_flags(const std::vector<bool>& frozen, cudaStream_t stream) {
  if (std::find(frozen.begin(), frozen.end(), true) == frozen.end()) return nullptr;
  if (frozen != flagged_) {
    const std::vector<uint8_t> flags(frozen.begin(), frozen.end());
    flagged_.clear();
    upload(stream, flags_, flags.data(), flags.size());
    flagged_ = frozen;
  }
  return flags_;
}

Workspace& Workspaces::take(const Call& call) {
  workspaces_.remove_if([&](const Workspace& w) { return w.capture && w.capture != call.capture; });
  auto chosen = workspaces_.end();
  int plans = 0;
  for (auto w = workspaces_.begin(); w != workspaces_.end(); ++w) {
    if (w->capture != call.capture) continue;
    if (!w->ticket || chosen == workspaces_.end()) chosen = w;
    plans += w->ticket != 0;
  }
  if (chosen == workspaces_.end() || (chosen->ticket && plans < kMostPlans)) {
    workspaces_.emplace_back().capture = call.capture;
  } else {
    workspaces_.splice(workspaces_.end(), workspaces_, chosen);
  }
  workspaces_.back().ticket = 0;
  return workspaces_.back();
}

Workspace* Workspaces::claim(const Call& call, const Step& step) {
  Workspace* found = nullptr;
  for (Workspace& workspace : workspaces_) {
    for (const Batch& batch : step.batches) {
      if (!workspace.has_plan_for(batch)) continue;
      workspace.ticket = 0;
      if (step.batches.size() == 1 && workspace.capture == call.capture) found = &workspace;
    }
  }
  return found;
}

void Workspaces::give_back(Call& call, const Step& step, Workspace& used) {
  int64_t ticket = 0;
  for (const Batch& batch : step.batches) ticket = std::max(ticket, batch.ticket);
  for (auto w = workspaces_.begin(); w != workspaces_.end();) {
    const bool stays =
        &*w == &used ? !call.is_capturing : w->capture != call.capture || w->ticket > ticket;
    if (!stays) w->give_up_memory(call);
    w = stays ? std::next(w) : workspaces_.erase(w);
  }
}

void Workspaces::forget_plans() {
  for (Workspace& workspace : workspaces_) workspace.ticket = 0;
}

}  // namespace tbegen::cuda
