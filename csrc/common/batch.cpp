#include "common/batch.h"

namespace tbegen {

void throw_bad_id(const std::string& table, int64_t rows, int64_t position, int64_t id,
                  const char* note) {
  throw std::out_of_range(message(
      "id ", id, " at position ", position, " of indices is out of range for table '", table,
      "', which has ", rows, " rows; correct the ids, or use on_bad_index=\"skip\"", note));
}

void throw_bad_offset(int64_t position, int64_t offset, int64_t ids, const char* note) {
  refuse("offsets[", position, "] is ", offset,
         ", but offsets must start at 0, never decrease, and end at the number of ids, ", ids,
         note);
}

void throw_non_finite(const std::string& table, int64_t id, const char* note) {
  throw std::runtime_error(
      message("a gradient is not finite: that of id ", id, " of table '", table,
              "'. Such rows kept their weights and state, and the others were updated; find what "
              "overflows, or pass grad_scaler= if the loss is scaled",
              note));
}

}  // namespace tbegen
