#include "torch/update.h"

namespace tbegen {
namespace {

const float* hold_floats(Update& update, const char* name, const Tensor& tensor, bool copy) {
  if (dtype_of(tensor) != Dtype::kFloat32 || !storage_covers(tensor) ||
      !(device_of(tensor) == update.tables->device)) {
    refuse(name, " is ", summary_of(tensor), "; it must be float32 on the tables' device");
  }
  update.tensors.push_back(tensor.is_contiguous() && !copy ? tensor : contiguous_copy(tensor));
  return static_cast<const float*>(update.tensors.back().data_ptr());
}

void find_winners(Lookup& lookup, const TableSet& set, Channel& channel) {
  const Tensor unused = lookup.allocate_output(set);
  lookup.allocate_winners(set);
  const int64_t ticket = std::exchange(lookup.batch.ticket, 0);
  channel.forward(set, lookup.batch, nullptr);
  lookup.batch.ticket = ticket;
}

const Batch& add_batch(Update& update, Channel& channel, const BatchArguments& arguments,
                       const Tensor& grad, const OptionalTensor& winners) {
  const TableSet& set = *update.tables;
  const Copies copies = channel.update_copies();
  Lookup lookup(set, arguments, copies);
  if (winners) {
    lookup.set_winners(set, *winners, copies);
  } else if (set.library.pooling == Pooling::kMax) {
    if (!arguments.features.empty() || !set.library.has_optimizer) {
      refuse("the tables that this max pooling read are not at hand; pass its winners");
    }
    find_winners(lookup, set, channel);
  }
  lookup.set_gradient(set, grad, copies);
  update.tensors.insert(update.tensors.end(), lookup.tensors.begin(), lookup.tensors.end());
  return update.step.batches.emplace_back(std::move(lookup.batch));
}

}  // namespace

Update start_update(std::shared_ptr<const TableSet> tables, const std::vector<double>& values) {
  const Library& library = tables->library;
  if (int(values.size()) != library.hyperparameter_count) {
    std::string names;
    for (int i = 0; i < library.hyperparameter_count; ++i) {
      names += message(i ? ", " : "", library.hyperparameter_names[i]);
    }
    refuse("hyperparameters has ", values.size(), " values; pass [", names, "]");
  }
  Update update{tables, {}, {}};
  update.step.frozen.resize(tables->tables.size());
  for (double value : values)
    update.step.hyperparameters.push_back({value, nullptr, Dtype::kOther});
  return update;
}

void add_batches(Update& update, Channel& channel, const LookupLists& lists) {
  const Tensors& tensors = lists.tensors;
  int64_t ids = 0, bags = 0;
  update.step.batches.reserve(tensors.size() / 3);
  for (size_t i = 0; i < tensors.size() / 3; ++i) {
    const BatchArguments arguments{
        tensors[3 * i + 1],
        tensors[3 * i + 2],
        lists.sample_weights ? lists.sample_weights->at(i) : std::nullopt,
        lists.batch_sizes ? lists.batch_sizes->at(i) : Numbers{},
        lists.tickets ? lists.tickets->at(i) : 0,
        lists.features ? lists.features->at(i) : Numbers{}};
    const Batch& batch = add_batch(update, channel, arguments, tensors[3 * i],
                                   lists.winners ? lists.winners->at(i) : std::nullopt);
    if ((ids += batch.ids) > kMaxIds || (bags += batch.bags) > kMaxIds) {
      refuse("one step may have ", kMaxIds, " ids or bags at most");
    }
  }
}

void set_scaling(Update& update, const Channel& channel, const OptionalTensor& scales,
                 const OptionalTensor& skip) {
  const bool copy = channel.update_copies().gradient;
  if (scales) {
    const int64_t count = scales->numel(), tables = update.tables->tables.size();
    if (count != 1 && count != tables) {
      refuse("scales has ", count, " numbers; pass one, or one for each of the ", tables,
             " tables");
    }
    update.step.scales = hold_floats(update, "scales", *scales, copy);
    update.step.scale_stride = count > 1;
  }
  if (skip) {
    if (skip->numel() != 1) refuse("skip is ", summary_of(*skip), "; pass one number");
    update.step.skip = hold_floats(update, "skip", *skip, copy);
  }
}

void read_on_device(Update& update, const std::vector<OptionalTensor>& hyperparameters) {
  for (size_t i = 0; i < hyperparameters.size(); ++i) {
    if (!hyperparameters[i]) continue;
    const Tensor& value = *hyperparameters[i];
    Hyperparameter& target = update.step.hyperparameters.at(i);
    if (value.numel() != 1 || dtype_of(value) > Dtype::kFloat64 || !storage_covers(value) ||
        !(device_of(value) == update.tables->device)) {
      refuse(update.tables->library.hyperparameter_names[i], " is ", summary_of(value),
             "; use a number, or a 0-d floating-point tensor on the tables' device");
    }
    target = {0, value.data_ptr(), dtype_of(value)};
  }
}

}  // namespace tbegen
