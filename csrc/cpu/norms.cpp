#include "cpu/norms.h"

#include <cmath>

namespace tbegen::cpu {
namespace {

// Which rows share a list depends on the number of threads. Their exact sum does not.
class Norms final : public RowConsumer {
 public:
  Norms(const Context& context, const std::vector<TableUses>& tables, float order)
      : context_(context), tables_(tables), order_(order), sums_(tables.size()) {}

  bool begin() override { return true; }

  void take(uint32_t t, const RowList& list) noexcept override {
    const ExactSum sum = context_.kernels.widths[tables_[t].table->width].measure(list, order_);
    const std::lock_guard lock(mutex_);
    sums_[t].add(sum);
  }

  float of(uint32_t t) const {
    if (order_ == INFINITY) return sums_[t].largest();
    const double total = sums_[t].total();
    return float(order_ == 2 ? std::sqrt(total) : std::pow(total, 1.0 / order_));
  }

 private:
  const Context& context_;
  const std::vector<TableUses>& tables_;
  const float order_;
  std::mutex mutex_;
  std::vector<ExactSum> sums_;
};

}  // namespace

void run_norms(const Context& context, const Step& step, Workspace& workspace, double order,
               float* result) {
  const std::vector<TableUses> tables = find_uses(context, step, workspace.uses);
  Norms norms(context, tables, float(order));
  run_phases(context, tables, workspace, norms);
  std::fill_n(result, context.tables.size(), 0.f);
  for (uint32_t t = 0; t < tables.size(); ++t) {
    result[context.index_of(*tables[t].table)] = norms.of(t);
  }
}

}  // namespace tbegen::cpu
