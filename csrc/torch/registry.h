// What a library keeps between calls: its back ends, the public ops' channels, and bound tables.
#pragma once

#include "torch/backend.h"

namespace tbegen::registry {

struct Binding {
  std::shared_ptr<const TableSet> tables;
  std::shared_ptr<Channel> channel;
  Tensors counters;  // step, seed, skipped

  int64_t* counter(int i) const { return static_cast<int64_t*>(counters[i].data_ptr()); }
};

// Call once, before the others.
void start(const Library&, std::initializer_list<Target>);

const Library& library();

// That of the tables' device.
Channel& public_channel(const TableSet&);
std::vector<std::shared_ptr<Channel>> public_channels();

// Opens a channel for the tables, and returns their handle.
int64_t bind(std::shared_ptr<const TableSet>, Tensors counters);
// Binds the tables again first if their memory has moved.
std::shared_ptr<const Binding> binding_for(int64_t handle);
// Returns what was bound, or null.
std::shared_ptr<const Binding> release(int64_t handle);

}  // namespace tbegen::registry
