// Runs a generated library's CPU kernels without torch, so that they can run on any processor.
//
// Usage: kernel_driver SEED NAME_HASH...
// There is a table for each width of the library. Arrays are files in the working folder, which
// are changed in place.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <thread>

#include "cpu/lookup.h"
#include "cpu/norms.h"
#include "cpu/threads.h"
#include "cpu/update.h"

namespace {

tbegen::Library library;
const tbegen::cpu::Kernels* kernels;

template <class T>
struct File {
  explicit File(const std::string& name) {
    const int descriptor = open(name.c_str(), O_RDWR);
    const off_t bytes = lseek(descriptor, 0, SEEK_END);
    void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) throw std::runtime_error("cannot map " + name);
    data = static_cast<T*>(memory);
    count = bytes / sizeof(T);
  }

  T* data;
  int64_t count;
};

}  // namespace

// What csrc/torch would supply.
namespace tbegen {

Registration::Registration(const Library& described, std::initializer_list<Target>) {
  library = described;
}

Backend* cpu::sync_backend(const Kernels& generated) {
  kernels = &generated;
  return nullptr;
}

int cpu::available_threads() { return 3; }

void cpu::run_on_threads(int count, void (*body)(void*, int), void* context) {
  std::vector<std::thread> threads;
  for (int thread = 0; thread < count; ++thread) threads.emplace_back(body, context, thread);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace tbegen

int main(int, char** arguments) {
  using namespace tbegen;
  const File<int64_t> indices("indices"), offsets("offsets");
  const int64_t bags = offsets.count - 1, batch_size = bags / library.dim_count;
  Batch batch{{indices.data, true}, {offsets.data, true}, nullptr, indices.count, bags, {}, {}, 0};

  std::vector<Table> tables(library.dim_count);
  int64_t columns = 0;
  for (int t = 0; t < library.dim_count; columns += library.dims[t++]) {
    const File<char> weight(message("weight", t));
    const uint32_t row_bytes = library.formats ? library.formats[t].row_bytes
                                               : library.dims[t] * size_of(library.weight_dtype);
    Table& table = tables[t];
    table.weight = weight.data;
    for (int s = 0; s < library.state_count; ++s) {
      table.state[s] = File<char>(message(library.states[s].name, t)).data;
    }
    table.name_hash = std::stoull(arguments[2 + t]);
    table.rows = uint32_t(weight.count / row_bytes);
    table.padding = kNoRow;
    table.dim = library.dims[t];
    table.width = t;
    if (library.formats) table.encoding = {nullptr, table.rows, row_bytes, false};
    batch.segments.push_back({t, t * batch_size, batch_size, columns, 0});
  }
  for (Segment& segment : batch.segments) segment.value_stride = columns;
  batch.value_count = batch_size * columns;
  if (library.pooling == Pooling::kMax) {
    batch.winners = File<int32_t>("winners").data;
  } else {
    batch.sample_weights = File<float>("sample_weights").data;
  }

  const std::vector<std::string> names;
  const cpu::Context context{library, *kernels, tables, names};
  batch.values = File<char>("output").data;
  cpu::run_forward(context, batch);
  if (library.formats) return 0;

  batch.values = File<char>("grad").data;
  const Clock clock{nullptr, nullptr, 1, std::stoll(arguments[1])};
  Step step{{batch}, {}, std::vector<bool>(tables.size()), clock};
  cpu::Workspace workspace;
  if (library.has_optimizer) {
    cpu::run_sample_weight_gradient(context, batch, File<float>("sample_weights_grad").data);
    const File<double> hyperparameters("hyperparameters");
    for (int i = 0; i < hyperparameters.count; ++i) {
      step.hyperparameters.push_back({hyperparameters.data[i], nullptr, Dtype::kOther});
    }
  } else {
    const File<double> orders("orders");
    float* const norms = File<float>("norms").data;
    for (int i = 0; i < orders.count; ++i) {
      cpu::run_norms(context, step, workspace, orders.data[i], norms + i * tables.size());
    }
    step.scales = File<float>("scale").data;
    step.rules = kSkipZeroRows | kRefuseNonFinite;
  }
  try {
    cpu::run_update(context, step, workspace);
  } catch (const std::runtime_error&) {
    if (library.has_optimizer) throw;
    *File<int32_t>("refusals").data += 1;
  }
}
