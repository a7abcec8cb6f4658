#include <algorithm>
#include <set>

#include "torch/arguments.h"

namespace tbegen {
namespace {

// These repeat the limits in tbegen/spec.
constexpr size_t kMaxTables = 100'000;
constexpr size_t kMaxFeatures = 100'000;

uint64_t fnv1a(const std::string& text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (unsigned char byte : text) hash = (hash ^ byte) * 0x100000001B3;
  return hash;
}

// The memory of a tensor that is used in place, and so cannot be converted or copied.
void* memory_of(const Tensor& tensor, Dtype dtype, const Shape& shape, Device device,
                const char* what, const std::string& table) {
  if (!tensor.defined() || dtype_of(tensor) != dtype || !has_shape(tensor, shape) ||
      !(device_of(tensor) == device)) {
    refuse("'", what, "' of table '", table, "' is ", summary_of(tensor), "; it must be ",
           name_of(dtype), " of shape ", name_of(shape), " on ", name_of(device));
  }
  if (!tensor.is_contiguous() || !storage_covers(tensor)) {
    refuse("'", what, "' of table '", table,
           "' is not contiguous, or its storage was freed; pass a contiguous tensor");
  }
  if (!is_aligned(tensor)) {
    refuse("'", what, "' of table '", table,
           "' starts at an address that its dtype does not allow; pass a clone");
  }
  return tensor.data_ptr();
}

void require_one_each(const char* name, size_t given, size_t tables) {
  if (given != 0 && given != tables) {
    refuse(name, " has ", given, " entries; give one for each of the ", tables, " tables, or none");
  }
}

int width_of(const Library& library, const Tensor& weight, const std::string& table) {
  const int* const end = library.dims + library.dim_count;
  if (weight.defined() && weight.dim() == 2 && weight.size(0) <= kMaxRows) {
    if (const int* found = std::find(library.dims, end, weight.size(1)); found != end) {
      return int(found - library.dims);
    }
  }
  refuse("table '", table, "' is ", summary_of(weight), ", but this library serves [rows, dim] ",
         "with at most ", kMaxRows, " rows and dim in ", name_of(Shape(library.dims, end)),
         "; add the width to the signature's dims");
}

void describe_floats(Table& table, const Library& library, const Tensor& weight, Device device,
                     const std::string& name) {
  table.width = width_of(library, weight, name);
  table.rows = uint32_t(weight.size(0));
  table.dim = int(weight.size(1));
  table.weight =
      memory_of(weight, library.weight_dtype, {table.rows, table.dim}, device, "weight", name);
}

int encoded_width_of(const Library& library, const std::string& format, int64_t dim,
                     const std::string& table) {
  std::string served;
  for (int w = 0; w < library.dim_count; ++w) {
    if (library.dims[w] == dim && library.formats[w].name == format) return w;
    served += message(w ? ", " : "", library.formats[w].name, " x ", library.dims[w]);
  }
  refuse("table '", table, "' is ", format, " x ", dim, ", but this library serves ", served,
         "; add it to the signature's formats and dims");
}

void describe_encoded(Table& table, const Library& library, const TableArguments& arguments,
                      size_t t, Device device, const std::string& name) {
  const EncodingArguments& given = arguments.encoding;
  const Tensor& weight = arguments.weights[t];
  table.width = encoded_width_of(library, given.formats[t], given.dims[t], name);
  table.dim = int(given.dims[t]);
  const int least_bytes = library.formats[table.width].row_bytes;
  if (!weight.defined() || weight.dim() != 2 || weight.size(0) > kMaxRows ||
      weight.size(1) < least_bytes || weight.size(1) > INT32_MAX) {
    refuse("table '", name, "' is ", summary_of(weight), "; it must be uint8 with at most ",
           kMaxRows, " rows of at least ", least_bytes, " bytes");
  }
  const int64_t rows = weight.size(0), row_bytes = weight.size(1);
  table.weight = memory_of(weight, Dtype::kUInt8, {rows, row_bytes}, device, "weight", name);
  table.rows = uint32_t(rows);
  table.encoding = {nullptr, uint32_t(rows), uint32_t(row_bytes), given.allow_pruned_ids};
  if (given.remappings.empty() || !given.remappings[t].defined()) return;
  if (const int64_t ids = std::min(given.remappings[t].numel(), kMaxRows)) {
    table.rows = uint32_t(ids);
    table.encoding.remapping = static_cast<const int32_t*>(
        memory_of(given.remappings[t], Dtype::kInt32, {ids}, device, "index_remapping", name));
  }
}

void require_fitting(const Library& library, const EncodingArguments& given, size_t tables) {
  require_one_each("index_remapping", given.remappings.size(), tables);
  if (library.formats && (given.formats.size() != tables || given.dims.size() != tables)) {
    refuse(library.name_space, " serves quantised tables; pass formats and dims, each with an ",
           "entry for each of the ", tables, " tables");
  }
  if (!library.formats && (given.formats.size() || given.dims.size() || given.remappings.size() ||
                           given.allow_pruned_ids)) {
    refuse(library.name_space, " serves float tables; leave out the arguments for quantised ones, ",
           "or give the signature formats");
  }
}

uint32_t padding_of(const Numbers& padding_idx, size_t t, int64_t rows, const std::string& name) {
  const int64_t padding = padding_idx.empty() ? -1 : padding_idx[t];
  if (padding < -1 || padding >= rows) {
    refuse("padding_idx of table '", name, "' is ", padding, "; use one of its ", rows,
           " rows, or -1 for none");
  }
  return padding < 0 ? kNoRow : uint32_t(padding);
}

// Two threads would update shared memory at once, each from its own gradient. Bound tables with the
// same keys are a cache's pool, which gives each slot to one of them.
void refuse_overlap(const TableArguments& arguments, const std::vector<Table>& tables) {
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges;
  const auto add = [&](const Tensor& tensor) {
    const auto begin = uintptr_t(tensor.data_ptr());
    const int64_t bytes = tensor.numel() * size_of(dtype_of(tensor));
    if (bytes) ranges.emplace_back(begin, begin + bytes);
  };
  std::set<const int64_t*> pools;
  const size_t states = arguments.state->size() / tables.size();
  for (size_t t = 0; t < tables.size(); ++t) {
    const int64_t* const keys = tables[t].ids.keys;
    if (keys && !arguments.names.empty() && !pools.insert(keys).second) continue;
    add(arguments.weights[t]);
    for (size_t s = 0; s < states; ++s) add((*arguments.state)[t * states + s]);
  }
  std::sort(ranges.begin(), ranges.end());
  for (size_t i = 1; i < ranges.size(); ++i) {
    if (ranges[i].first < ranges[i - 1].second) {
      refuse(
          "two of the weights and state tensors share memory; pass a shared table once, and "
          "name it twice in feature_table_map");
    }
  }
}

}  // namespace

TableSet::TableSet(const Library& library, TableArguments given)
    : library(library), arguments(std::move(given)) {
  const size_t count = arguments.weights.size();
  if (count == 0) refuse("weights is empty; pass a list of one or more tables");
  if (count > kMaxTables || arguments.feature_table_map.size() > kMaxFeatures) {
    refuse("a call takes at most ", kMaxTables, " tables and ", kMaxFeatures,
           " features; split them between calls");
  }
  require_one_each("padding_idx", arguments.padding_idx.size(), count);
  require_one_each("first_ids", arguments.first_ids.size(), count);
  require_one_each("row_keys", arguments.row_keys.size(), count);
  require_one_each("steps", arguments.steps.size(), count);
  require_fitting(library, arguments.encoding, count);
  if (arguments.state && arguments.state->size() != count * library.state_count) {
    std::string names;
    for (int s = 0; s < library.state_count; ++s)
      names += message(s ? ", " : "", library.states[s].name);
    refuse("state has ", arguments.state->size(), " tensors; pass [", names, "] for each of the ",
           count, " tables in turn");
  }

  tables.resize(count);
  for (size_t t = 0; t < count; ++t) {
    const std::string name = table_name(arguments.names, t);
    const Tensor& weight = arguments.weights[t];
    Table& table = tables[t];
    if (t == 0) device = weight.defined() ? device_of(weight) : Device{};
    library.formats ? describe_encoded(table, library, arguments, t, device, name)
                    : describe_floats(table, library, weight, device, name);
    const int64_t rows = table.rows, dim = table.dim;
    table.name_hash = fnv1a(name);
    for (int s = 0; arguments.state && s < library.state_count; ++s) {
      const StateSpec& spec = library.states[s];
      table.state[s] =
          memory_of((*arguments.state)[t * library.state_count + s], spec.dtype,
                    spec.per_row ? Shape{rows} : Shape{rows, dim}, device, spec.name, name);
    }
    if (!arguments.first_ids.empty()) table.ids.first = arguments.first_ids[t];
    if (!arguments.row_keys.empty() &&
        (arguments.first_ids.empty() || arguments.row_keys[t].numel())) {
      table.ids.keys = static_cast<const int64_t*>(
          memory_of(arguments.row_keys[t], Dtype::kInt64, {rows}, device, "row_keys", name));
    }
    if (!arguments.steps.empty()) {
      table.clock.counts_frozen = arguments.counts_frozen;
      table.clock.count = static_cast<int64_t*>(
          memory_of(arguments.steps[t], Dtype::kInt64, {}, device, "step", name));
    }
    table.padding = padding_of(arguments.padding_idx, t, rows, name);
    if (arguments.feature_table_map.empty()) feature_tables.push_back(int(t));
  }
  for (int64_t table : arguments.feature_table_map) {
    if (table < 0 || table >= int64_t(count)) {
      refuse("feature_table_map holds ", table, "; use table numbers from 0 to ", count - 1);
    }
    feature_tables.push_back(int(table));
  }
  if (arguments.state) refuse_overlap(arguments, tables);
}

TableSet::TableSet(const Library& library, Device device, const Numbers& rows, const Numbers& dims,
                   const Numbers& padding)
    : library(library), tables(rows.size()), device(device) {
  if (rows.empty() || rows.size() > kMaxTables || dims.size() != rows.size()) {
    refuse("rows and dims must each have an entry for each table");
  }
  require_one_each("padding_idx", padding.size(), rows.size());
  for (size_t t = 0; t < rows.size(); ++t) {
    const int* const end = library.dims + library.dim_count;
    const int* const found = std::find(library.dims, end, dims[t]);
    if (found == end || rows[t] < 0 || rows[t] > kMaxRows) {
      refuse("this library serves no table of ", rows[t], " x ", dims[t]);
    }
    tables[t].rows = uint32_t(rows[t]);
    tables[t].dim = *found;
    tables[t].width = int(found - library.dims);
    tables[t].padding = padding_of(padding, t, rows[t], table_name({}, t));
    feature_tables.push_back(int(t));
  }
}

bool TableSet::is_current() const {
  for (size_t t = 0; t < tables.size(); ++t) {
    const Tensor& weight = arguments.weights[t];
    const Encoding& encoding = tables[t].encoding;
    if (weight.data_ptr() != tables[t].weight || !weight.is_contiguous() ||
        weight.size(0) != (encoding.remapping ? encoding.stored_rows : tables[t].rows))
      return false;
    if (tables[t].ids.keys && arguments.row_keys[t].data_ptr() != tables[t].ids.keys) return false;
    const int64_t* const count = tables[t].clock.count;
    if (count && arguments.steps[t].data_ptr() != count) return false;
    const void* const remapping = encoding.remapping;
    if (remapping && arguments.encoding.remappings[t].data_ptr() != remapping) return false;
    for (int s = 0; arguments.state && s < library.state_count; ++s) {
      const Tensor& state = (*arguments.state)[t * library.state_count + s];
      if (state.data_ptr() != tables[t].state[s]) return false;
    }
  }
  return true;
}

}  // namespace tbegen
