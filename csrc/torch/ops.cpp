// The ops of a library. The public ones take their tables in each call. Modules bind theirs once
// and pass a handle to the ops that start with an underscore.
#include <torch/csrc/stable/library.h>

#include <cmath>

#include "torch/registry.h"
#include "torch/texts.h"
#include "torch/update.h"

namespace tbegen {
namespace {

using registry::binding_for;
using registry::public_channel;

void require_optimizer(const TableSet& set) {
  if (!set.library.has_optimizer || !set.arguments.state) {
    refuse(set.library.name_space, " has no optimizer for these tables; name one in the signature");
  }
}

Tensor look_up(const TableSet& set, Channel& channel, const BatchArguments& arguments,
               int64_t* skipped) {
  Lookup lookup(set, arguments);
  Tensor output = lookup.allocate_output(set);
  channel.forward(set, lookup.batch, skipped);
  return output;
}

Tensor forward(Tensors weights, Tensor indices, Tensor offsets, OptionalTensor sample_weights,
               Numbers feature_table_map, Numbers padding_idx, Numbers batch_sizes,
               std::optional<Texts> formats, Numbers dims, std::optional<Tensors> remappings,
               bool allow_pruned_ids) {
  const EncodingArguments encoding{take_texts(formats.value_or(Texts{})), dims,
                                   remappings.value_or(Tensors{}), allow_pruned_ids};
  const TableSet set(
      registry::library(),
      {std::move(weights), {}, feature_table_map, padding_idx, {}, {}, {}, encoding});
  return look_up(set, public_channel(set), {indices, offsets, sample_weights, batch_sizes},
                 nullptr);
}

void update(Tensors weights, Tensors state, Tensor grad, Tensor indices, Tensor offsets,
            std::vector<double> hyperparameters, double step, OptionalTensor sample_weights,
            Numbers feature_table_map, Numbers padding_idx, Numbers batch_sizes, int64_t seed,
            std::optional<Tensors> row_keys) {
  if (!(step >= 1 && step <= 0x1p53) || step != std::floor(step)) {
    refuse("step is ", step, "; pass this update's number, which is 1 for the first");
  }
  const auto set =
      std::make_shared<TableSet>(registry::library(), TableArguments{std::move(weights),
                                                                     std::move(state),
                                                                     feature_table_map,
                                                                     padding_idx,
                                                                     row_keys.value_or(Tensors{}),
                                                                     {},
                                                                     {}});
  Channel& channel = public_channel(*set);
  require_optimizer(*set);
  Update update = start_update(set, hyperparameters);
  update.step.clock = {nullptr, nullptr, int64_t(step), seed};
  add_batches(update, channel,
              {{grad, indices, offsets},
               std::vector{sample_weights},
               std::vector<Numbers>{batch_sizes},
               {},
               {},
               {}});
  channel.update(std::move(update));
}

void wait() {
  for (const auto& channel : registry::public_channels()) channel->wait();
}

int64_t bind(Tensors weights, std::optional<Tensors> state, Tensors counters, Tensors steps,
             bool counts_frozen, Numbers feature_table_map, Numbers padding_idx, Tensors row_keys,
             Numbers first_ids, Texts names, Texts formats, Numbers dims, Tensors remappings,
             bool allow_pruned_ids) {
  const auto set = std::make_shared<TableSet>(
      registry::library(), TableArguments{std::move(weights),
                                          std::move(state),
                                          feature_table_map,
                                          padding_idx,
                                          row_keys,
                                          first_ids,
                                          take_texts(names),
                                          {take_texts(formats), dims, remappings, allow_pruned_ids},
                                          steps,
                                          counts_frozen});
  bool valid = counters.size() == 3;
  for (const Tensor& counter : counters) {
    valid = valid && counter.defined() && dtype_of(counter) == Dtype::kInt64 &&
            counter.numel() == 1 && device_of(counter) == set->device && storage_covers(counter);
  }
  if (!valid) refuse("counters must be step, seed and skipped, as int64 on the tables' device");
  return registry::bind(set, std::move(counters));
}

void release(int64_t handle) {
  if (const auto binding = registry::release(handle)) binding->channel->wait();
}

void flush(int64_t handle) { binding_for(handle)->channel->wait(); }

void follow(int64_t handle) { binding_for(handle)->channel->follow(); }

Tensor bound_lookup(int64_t handle, Tensor indices, Tensor offsets, OptionalTensor sample_weights,
                    Numbers batch_sizes, int64_t ticket) {
  const auto binding = binding_for(handle);
  return look_up(*binding->tables, *binding->channel,
                 {indices, offsets, sample_weights, batch_sizes, ticket}, binding->counter(2));
}

Tensor bound_sample_weight_gradient(int64_t handle, Tensor grad, Tensor indices, Tensor offsets,
                                    Tensor sample_weights, Numbers batch_sizes) {
  const auto binding = binding_for(handle);
  const TableSet& set = *binding->tables;
  Lookup lookup(set, {indices, offsets, sample_weights, batch_sizes});
  lookup.set_gradient(set, grad);
  Tensor result = allocate({lookup.batch.ids}, Dtype::kFloat32, set.device);
  binding->channel->sample_weight_gradient(set, lookup.batch,
                                           static_cast<float*>(result.data_ptr()));
  return result;
}

std::tuple<Tensor, Tensor> bound_winners(int64_t handle, Tensor indices, Tensor offsets,
                                         OptionalTensor sample_weights, Numbers batch_sizes) {
  const auto binding = binding_for(handle);
  const TableSet& set = *binding->tables;
  Lookup lookup(set, {indices, offsets, sample_weights, batch_sizes});
  Tensor winners = lookup.allocate_winners(set), output = lookup.allocate_output(set);
  binding->channel->forward(set, lookup.batch, binding->counter(2));
  return {output, winners};
}

void bound_update(int64_t handle, Tensors lookups, OptionalList<OptionalTensor> sample_weights,
                  OptionalList<Numbers> batch_sizes, OptionalList<Numbers> features,
                  OptionalList<OptionalTensor> winners, OptionalList<int64_t> tickets,
                  std::vector<double> hyperparameters, OptionalList<OptionalTensor> on_device,
                  OptionalList<int64_t> frozen, OptionalTensor scales, OptionalTensor skip,
                  int64_t rules) {
  const auto binding = binding_for(handle);
  require_optimizer(*binding->tables);
  Update update = start_update(binding->tables, hyperparameters);
  update.step.clock = {binding->counter(0), binding->counter(1), 0, 0};
  update.step.rules = int(rules);
  update.tensors = binding->counters;
  for (int64_t table : frozen.value_or(Numbers{})) update.step.frozen.at(table) = true;
  if (on_device) read_on_device(update, *on_device);
  set_scaling(update, *binding->channel, scales, skip);
  add_batches(update, *binding->channel,
              {std::move(lookups), sample_weights, batch_sizes, features, winners, tickets});
  binding->channel->update(std::move(update));
}

// A lazy gradient outlives its module's tensors, as under FSDP, so these two use none of them.
Update start_sums(std::shared_ptr<const TableSet> set, const LookupLists& lists) {
  if (set->library.has_optimizer || set->library.formats) {
    refuse("gradients are summed by a library of float tables that has no optimizer");
  }
  Update update = start_update(set, {});
  update.step.clock = {nullptr, nullptr, 1, 0};
  update.step.rules = kWasChecked;
  add_batches(update, public_channel(*set), lists);
  return update;
}

void add_gradient(Tensors targets, Numbers padding_idx, Tensors lookups,
                  OptionalList<OptionalTensor> sample_weights, OptionalList<Numbers> batch_sizes,
                  OptionalList<Numbers> features, OptionalList<OptionalTensor> winners,
                  OptionalTensor scales) {
  const auto set = std::make_shared<TableSet>(
      registry::library(),
      TableArguments{std::move(targets), Tensors{}, {}, padding_idx, {}, {}, {}});
  Update update = start_sums(set, {lookups, sample_weights, batch_sizes, features, winners, {}});
  Channel& channel = public_channel(*set);
  set_scaling(update, channel, scales, std::nullopt);
  channel.update(std::move(update));
}

Tensor norms(Numbers rows, Numbers dims, Numbers padding_idx, Tensors lookups,
             OptionalList<OptionalTensor> sample_weights, OptionalList<Numbers> batch_sizes,
             OptionalList<Numbers> features, OptionalList<OptionalTensor> winners, double order) {
  if (lookups.empty() || !(order > 0)) refuse("a norm needs a lookup, and a positive order");
  const auto set = std::make_shared<TableSet>(registry::library(), device_of(lookups[0]), rows,
                                              dims, padding_idx);
  const Update update =
      start_sums(set, {lookups, sample_weights, batch_sizes, features, winners, {}});
  Tensor result = allocate({int64_t(rows.size())}, Dtype::kFloat32, set->device);
  public_channel(*set).norms(update, order, static_cast<float*>(result.data_ptr()));
  return result;
}

#define TBEGEN_LOOKUPS                                                                         \
  "Tensor[] lookups, Tensor?[]? per_sample_weights, int[][]? batch_sizes, int[][]? features, " \
  "Tensor?[]? winners"

struct Op {
  const char* schema;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
  bool takes_tensors = true;
};

constexpr Op kOps[] = {
    {"forward(Tensor[] weights, Tensor indices, Tensor offsets, Tensor? per_sample_weights=None, "
     "*, int[] feature_table_map=[], int[] padding_idx=[], int[] batch_sizes=[], "
     "str[]? formats=None, int[] dims=[], Tensor[]? index_remapping=None, "
     "bool allow_pruned_ids=False) -> Tensor",
     TORCH_BOX(&forward)},
    {"update(Tensor(a!)[] weights, Tensor(b!)[] state, Tensor grad, Tensor indices, "
     "Tensor offsets, float[] hyperparameters, float step, Tensor? per_sample_weights=None, "
     "*, int[] feature_table_map=[], int[] padding_idx=[], int[] batch_sizes=[], int seed=0, "
     "Tensor[]? row_keys=None) -> ()",
     TORCH_BOX(&update)},
    {"wait() -> ()", TORCH_BOX(&wait), false},
    {"_bind(Tensor[] weights, Tensor[]? state, Tensor[] counters, Tensor[] steps, "
     "bool counts_frozen, int[] feature_table_map, "
     "int[] padding_idx, Tensor[] row_keys, int[] first_ids, str[] names, str[] formats, "
     "int[] dims, Tensor[] remappings, bool allow_pruned_ids) -> int",
     TORCH_BOX(&bind)},
    {"_release(int handle) -> ()", TORCH_BOX(&release), false},
    {"_flush(int handle) -> ()", TORCH_BOX(&flush), false},
    {"_follow(int handle) -> ()", TORCH_BOX(&follow), false},
    {"_lookup(int handle, Tensor indices, Tensor offsets, Tensor? per_sample_weights, "
     "int[] batch_sizes, int ticket) -> Tensor",
     TORCH_BOX(&bound_lookup)},
    {"_sample_weight_gradient(int handle, Tensor grad, Tensor indices, Tensor offsets, "
     "Tensor per_sample_weights, int[] batch_sizes) -> Tensor",
     TORCH_BOX(&bound_sample_weight_gradient)},
    {"_winners(int handle, Tensor indices, Tensor offsets, Tensor? per_sample_weights, "
     "int[] batch_sizes) -> (Tensor, Tensor)",
     TORCH_BOX(&bound_winners)},
    {"_update(int handle, " TBEGEN_LOOKUPS ", int[]? tickets, float[] hyperparameters, "
     "Tensor?[]? on_device, int[]? frozen, Tensor? scales, Tensor? skip, int rules) -> ()",
     TORCH_BOX(&bound_update)},
    {"_add_gradient(Tensor(a!)[] targets, int[] padding_idx, " TBEGEN_LOOKUPS
     ", Tensor? scales) -> ()",
     TORCH_BOX(&add_gradient)},
    {"_norms(int[] rows, int[] dims, int[] padding_idx, " TBEGEN_LOOKUPS ", float order) -> Tensor",
     TORCH_BOX(&norms)},
};

void implement(const char* dispatch_key, bool takes_tensors) {
  TorchLibraryHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_library_init_impl(registry::library().name_space, dispatch_key,
                                                      __FILE__, __LINE__, &handle));
  for (const Op& op : kOps) {
    if (op.takes_tensors != takes_tensors) continue;
    const std::string name(op.schema, std::strchr(op.schema, '('));
    TORCH_ERROR_CODE_CHECK(torch_library_impl(handle, name.c_str(), op.kernel, TORCH_ABI_VERSION));
  }
}

}  // namespace

Registration::Registration(const Library& library, std::initializer_list<Target> targets) {
  registry::start(library, targets);
  TorchLibraryHandle handle;
  // Fails if a copy of this library is loaded already. That one then serves.
  if (aoti_torch_library_init_def(library.name_space, __FILE__, __LINE__, &handle)) return;
  for (const Op& op : kOps) TORCH_ERROR_CODE_CHECK(aoti_torch_library_def(handle, op.schema));
  implement("CompositeExplicitAutograd", false);
  for (const Target& target : targets) implement(target.dispatch_key, true);
}

}  // namespace tbegen
