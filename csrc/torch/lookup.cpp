#include "torch/arguments.h"

namespace tbegen {
namespace {

bool is_wide(const char* name, const Tensor& tensor) {
  const Dtype dtype = tensor.defined() ? dtype_of(tensor) : Dtype::kOther;
  if ((dtype != Dtype::kInt32 && dtype != Dtype::kInt64) || tensor.dim() != 1) {
    refuse(name, " is ", summary_of(tensor), "; pass a 1-d tensor of int32 or int64");
  }
  if (tensor.numel() > kMaxIds) {
    refuse(name, " has ", tensor.numel(), " entries; split the batch to have at most ", kMaxIds);
  }
  return dtype == Dtype::kInt64;
}

void require_max_pooling(const TableSet& set) {
  if (set.library.pooling != Pooling::kMax) refuse("only pooling \"max\" has winners");
}

}  // namespace

Lookup::Lookup(const TableSet& set, const BatchArguments& given, Copies copies) {
  batch.indices.wide = is_wide("indices", given.indices);
  batch.offsets.wide = is_wide("offsets", given.offsets);
  batch.ids = given.indices.numel();
  batch.bags = given.offsets.numel() - 1;
  batch.has_own_layout = !given.batch_sizes.empty() || !given.features.empty();
  batch.ticket = given.ticket;
  lay_out(set, given.batch_sizes, given.features);
  batch.indices.data = hold("indices", given.indices, set.device, copies.ids);
  batch.offsets.data = hold("offsets", given.offsets, set.device, copies.ids);
  if (!given.sample_weights) return;

  const Tensor& weights = *given.sample_weights;
  if (set.library.pooling == Pooling::kNone) {
    refuse("per_sample_weights needs pooling \"sum\" or \"mean\"; multiply the output instead");
  }
  if (set.library.pooling == Pooling::kMax) {
    refuse("per_sample_weights needs pooling \"sum\" or \"mean\", not \"max\"; leave them out");
  }
  if (dtype_of(weights) != Dtype::kFloat32 || !has_shape(weights, {batch.ids})) {
    refuse("per_sample_weights is ", summary_of(weights), "; pass float32 of shape [", batch.ids,
           "], one for each id");
  }
  batch.sample_weights =
      static_cast<const float*>(hold("per_sample_weights", weights, set.device, copies.ids));
}

Tensor Lookup::allocate_output(const TableSet& set) {
  Tensor output = allocate(output_shape, set.library.output_dtype, set.device);
  batch.values = output.data_ptr();
  return output;
}

Tensor Lookup::allocate_winners(const TableSet& set) {
  require_max_pooling(set);
  tensors.push_back(allocate(output_shape, Dtype::kInt32, set.device));
  batch.winners = static_cast<int32_t*>(tensors.back().data_ptr());
  return tensors.back();
}

void Lookup::set_winners(const TableSet& set, const Tensor& winners, Copies copies) {
  require_max_pooling(set);
  if (dtype_of(winners) != Dtype::kInt32 || !has_shape(winners, output_shape)) {
    refuse("winners is ", summary_of(winners), "; it must be int32 of the output's shape");
  }
  batch.winners = static_cast<int32_t*>(hold("winners", winners, set.device, copies.gradient));
}

void Lookup::set_gradient(const TableSet& set, const Tensor& grad, Copies copies) {
  if (!grad.defined() || dtype_of(grad) != set.library.output_dtype ||
      !has_shape(grad, output_shape)) {
    refuse("grad is ", summary_of(grad), "; it must be like the output, ",
           name_of(set.library.output_dtype), " of shape ", name_of(output_shape));
  }
  batch.values = hold("grad", grad, set.device, copies.gradient);
}

void* Lookup::hold(const char* name, const Tensor& tensor, Device device, bool copy) {
  if (!(device_of(tensor) == device)) {
    refuse(name, " is on ", name_of(device_of(tensor)), " and the tables are on ", name_of(device),
           "; move it there");
  }
  if (!storage_covers(tensor)) refuse("the storage of ", name, " has been freed");
  tensors.push_back(tensor.is_contiguous() && !copy ? tensor : contiguous_copy(tensor));
  return tensors.back().data_ptr();
}

void Lookup::lay_out(const TableSet& set, const Numbers& batch_sizes, const Numbers& own) {
  for (int64_t table : own) {
    if (table >= int64_t(set.tables.size()) || table < -kMaxDim)
      refuse("there is no table ", table);
  }
  const int64_t features = own.empty() ? set.feature_tables.size() : own.size();
  const auto table_of = [&](int64_t f) {
    return own.empty() ? set.feature_tables[f] : own[f] < 0 ? kNoTable : int(own[f]);
  };
  const auto dim_of = [&](int64_t f) {
    return table_of(f) == kNoTable ? int(-own[f]) : set.tables[table_of(f)].dim;
  };
  const bool pooled = set.library.pooling != Pooling::kNone;
  for (int64_t f = 1; !pooled && f < features; ++f) {
    if (dim_of(f) == dim_of(0)) continue;
    refuse("pooling \"none\" needs one width, but the tables have ", dim_of(0), " and ", dim_of(f),
           "; look each width up separately");
  }

  if (batch_sizes.empty()) {
    if (batch.bags < 0 || batch.bags % features != 0) {
      refuse("offsets has ", batch.bags + 1, " entries; with ", features, " features it needs ",
             features, " * batch size + 1, the last being the number of ids");
    }
    const int64_t size = batch.bags / features;
    int64_t columns = 0;
    batch.segments.reserve(features);
    for (int64_t f = 0; f < features; columns += dim_of(f++)) {
      // An empty output has no address to add an offset to.
      batch.segments.push_back({table_of(f), f * size, size, size ? columns : 0, 0});
    }
    for (Segment& segment : batch.segments) segment.value_stride = columns;
    output_shape = pooled ? Shape{size, columns} : Shape{batch.ids, dim_of(0)};
    batch.value_count = output_shape[0] * output_shape[1];
    return;
  }

  const char* const name = "batch_size_per_feature_per_rank";
  if (!pooled) refuse(name, " needs pooling; with \"none\", leave it out");
  if (batch_sizes.size() % features != 0) {
    refuse(name, " must have one list for each of the ", features, " features, all equally long");
  }
  const int64_t ranks = batch_sizes.size() / features;
  int64_t bags = 0;
  for (int64_t i = 0; i < features * ranks; bags += batch_sizes[i++]) {
    if (batch_sizes[i] < 0 || batch_sizes[i] > kMaxIds) {
      refuse(name, " holds ", batch_sizes[i], "; use sizes from 0 to ", kMaxIds);
    }
    batch.segments.push_back({table_of(i / ranks), bags, batch_sizes[i], 0, dim_of(i / ranks)});
  }
  if (bags != batch.bags) {
    refuse("offsets has ", batch.bags + 1, " entries, but ", name, " adds up to ", bags,
           " bags, which need ", bags + 1);
  }
  // Bags come feature by feature, but their values rank by rank.
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (int64_t f = 0; f < features; ++f) {
      Segment& segment = batch.segments[f * ranks + rank];
      segment.value_offset = batch.value_count;
      batch.value_count += segment.bags * segment.value_stride;
    }
  }
  output_shape = {batch.value_count};
}

}  // namespace tbegen
