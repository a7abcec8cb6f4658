#include "cpu/update.h"

#include "common/rounding.h"

namespace tbegen::cpu {
namespace {

class Update final : public RowConsumer {
 public:
  Update(const Context& context, const Step& step, Workspace& workspace)
      : context_(context),
        step_(step),
        workspace_(workspace),
        tables_(find_uses(context, step, workspace.uses)),
        args_(tables_.size()) {}

  void run() {
    run_phases(context_, tables_, workspace_, *this);
    if (refused_row_ == kNoRow) return;
    const Table& table = *tables_[refused_table_].table;
    throw_non_finite(table_name(context_.names, context_.index_of(table)),
                     int64_t(table.ids[refused_row_]));
  }

  bool begin() override {
    if (step_.skip && *step_.skip != 0) return false;
    std::vector<std::pair<int64_t, uint32_t>> steps;  // a table's own, and its place
    steps.reserve(tables_.size());
    char* const scalars =
        workspace_.scalars.reserve(tables_.size() * context_.kernels.scalar_bytes);

    // Nothing can fail from here on.
    Clock clock = step_.clock;
    clock.advance();
    for (size_t t = 0; t < context_.tables.size(); ++t) {
      const Table& table = context_.tables[t];
      const int64_t own = table.clock.advance(clock.step, step_.frozen[t]);
      const auto next = uint32_t(steps.size());
      if (next < tables_.size() && tables_[next].table == &table) steps.emplace_back(own, next);
    }
    if (!std::is_sorted(steps.begin(), steps.end())) std::sort(steps.begin(), steps.end());
    prepare(steps, clock.seed, scalars);
    return true;
  }

  void take(uint32_t t, const RowList& list) noexcept override {
    const Table& table = *tables_[t].table;
    const uint32_t row = context_.kernels.widths[table.width].update(args_[t], list);
    if (row == kNoRow) return;
    const std::lock_guard lock(mutex_);
    if (t > refused_table_) return;
    refused_row_ = with_lower_id(table, t == refused_table_ ? refused_row_ : kNoRow, row);
    refused_table_ = t;
  }

 private:
  // Tables at the same step, which are neighbours in `steps`, share their scalars.
  void prepare(const std::vector<std::pair<int64_t, uint32_t>>& steps, int64_t seed, char* room) {
    double hyperparameters[kMaxHyperparameters];
    std::transform(step_.hyperparameters.begin(), step_.hyperparameters.end(), hyperparameters,
                   [](const Hyperparameter& given) { return given.value; });
    UpdateArgs args{};
    args.skips_zero_rows = step_.rules & kSkipZeroRows;
    args.refuses_non_finite = step_.rules & kRefuseNonFinite;
    for (size_t i = 0; i < steps.size(); ++i) {
      const auto [step, t] = steps[i];
      if (i == 0 || step != steps[i - 1].first) {
        context_.kernels.hoist(hyperparameters, double(step), room);
        args.scalars = std::exchange(room, room + context_.kernels.scalar_bytes);
        args.step_key = rounding::step_key(seed, step);
      }
      args.table = tables_[t].table;
      const size_t index = context_.index_of(*args.table);
      args.scale = step_.scales ? step_.scales[index * step_.scale_stride] : 1.f;
      args_[t] = args;
    }
  }

  const Context& context_;
  const Step& step_;
  Workspace& workspace_;
  const std::vector<TableUses> tables_;
  std::vector<UpdateArgs> args_;  // for each of them
  // The first table's lowest id is reported, whichever thread finds it.
  std::mutex mutex_;
  uint32_t refused_table_ = UINT32_MAX, refused_row_ = kNoRow;
};

}  // namespace

void run_update(const Context& context, const Step& step, Workspace& workspace) {
  Update(context, step, workspace).run();
}

}  // namespace tbegen::cpu
