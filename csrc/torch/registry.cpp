#include "torch/registry.h"

#include <pthread.h>

#include <map>
#include <mutex>

namespace tbegen::registry {
namespace {

// Nothing is destroyed while `mutex` is held, because freeing a tensor may need the GIL.
struct State {
  Library library;
  Backend* cpu = nullptr;
  Backend* cuda = nullptr;
  std::mutex mutex;
  std::map<int, std::shared_ptr<Channel>> public_channels;  // by device index
  std::map<int64_t, std::shared_ptr<const Binding>> bindings;
  int64_t last_handle = 0;
};

// Never destroyed: at exit, torch and Python may already be gone.
State& state() {
  static State* const instance = new State;
  return *instance;
}

std::shared_ptr<Channel> open_channel(const TableSet& set) {
  const bool is_cuda = set.device.type == aoti_torch_device_type_cuda();
  Backend* backend = set.device.is_cpu() ? state().cpu : is_cuda ? state().cuda : nullptr;
  if (!backend) {
    refuse("the tables are on ", name_of(set.device), ", for which ", state().library.name_space,
           " has no kernels; add the target to its signature");
  }
  return backend->open(set.device, set.arguments.names);
}

std::shared_ptr<const Binding> exchange_binding(int64_t handle,
                                                std::shared_ptr<const Binding> next) {
  const std::lock_guard lock(state().mutex);
  state().bindings[handle].swap(next);
  if (!state().bindings[handle]) state().bindings.erase(handle);
  return next;
}

}  // namespace

void start(const Library& library, std::initializer_list<Target> targets) {
  state().library = library;
  for (const Target& target : targets) {
    (std::strcmp(target.dispatch_key, "CPU") == 0 ? state().cpu : state().cuda) = target.backend;
  }
  const auto unlock = [] { state().mutex.unlock(); };  // so that no child inherits it locked
  pthread_atfork([] { state().mutex.lock(); }, unlock, unlock);
}

const Library& library() { return state().library; }

Channel& public_channel(const TableSet& set) {
  std::unique_lock lock(state().mutex);
  auto& channel = state().public_channels[set.device.index];
  if (!channel) {
    lock.unlock();
    const auto opened = open_channel(set);
    lock.lock();
    if (!channel) channel = opened;
    lock.unlock();
  }
  return *channel;
}

std::vector<std::shared_ptr<Channel>> public_channels() {
  std::vector<std::shared_ptr<Channel>> channels;
  const std::lock_guard lock(state().mutex);
  for (const auto& [device, channel] : state().public_channels) {
    if (channel) channels.push_back(channel);
  }
  return channels;
}

int64_t bind(std::shared_ptr<const TableSet> set, Tensors counters) {
  auto binding = std::make_shared<Binding>(Binding{set, open_channel(*set), std::move(counters)});
  binding->channel->bind(*set);
  const std::lock_guard lock(state().mutex);
  state().bindings[++state().last_handle] = binding;
  return state().last_handle;
}

std::shared_ptr<const Binding> binding_for(int64_t handle) {
  std::unique_lock lock(state().mutex);
  const auto found = state().bindings.find(handle);
  if (found == state().bindings.end()) refuse("no tables are bound to handle ", handle);
  std::shared_ptr<const Binding> binding = found->second;
  lock.unlock();
  if (!binding->tables->is_current()) {
    auto tables = std::make_shared<TableSet>(state().library, binding->tables->arguments);
    binding->channel->bind(*tables);
    binding = std::make_shared<Binding>(Binding{tables, binding->channel, binding->counters});
    exchange_binding(handle, binding);
  }
  return binding;
}

std::shared_ptr<const Binding> release(int64_t handle) { return exchange_binding(handle, nullptr); }

}  // namespace tbegen::registry
