// What the ops ask of a target.
#pragma once

#include <memory>

#include "torch/arguments.h"

namespace tbegen {

// A step, and the tensors that keep its memory alive.
struct Update {
  std::shared_ptr<const TableSet> tables;
  Step step;
  Tensors tensors;
};

// A sequence of calls with its own pending work and errors: one module's, or the public ops'.
// Any thread may call it.
class Channel {
 public:
  virtual ~Channel() = default;

  // All later calls are for these tables. They may differ from those bound before in their memory
  // and their rows, and in nothing else.
  virtual void bind(const TableSet&) {}

  // Adds the number of skipped ids to `*skipped`, if given. For a batch with a ticket, it may begin
  // the update's work.
  virtual void forward(const TableSet&, const Batch&, int64_t* skipped) = 0;
  virtual void sample_weight_gradient(const TableSet&, const Batch&, float* result) = 0;
  virtual void update(Update) = 0;
  // Writes the norm of each table's gradient, whose rows are sums, to `result` on the device.
  // `order` is positive, or infinity. Only in a library whose optimizer is AddGradient. It reads no
  // weights, and takes no scales. CUDA gives zeros for a bad batch.
  virtual void norms(const Update&, double order, float* result) = 0;
  virtual Copies update_copies() const = 0;
  // Makes what the caller does next follow the pending updates. On CUDA the host does not wait.
  virtual void follow() = 0;
  // Finishes pending work, and throws its first error.
  virtual void wait() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // `names` are for messages.
  virtual std::shared_ptr<Channel> open(Device, std::vector<std::string> names) = 0;
};

}  // namespace tbegen
