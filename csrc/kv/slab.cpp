#include "kv/slab.h"

#include <cmath>
#include <cstring>

#include "common/rounding.h"

namespace tbegen::kv {
namespace {

// For finite values within float16's range.
uint16_t to_nearest_float16(float x) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000u;
  const float size = std::fabs(x);
  if (size < 0x1p-14f) return uint16_t(sign | uint32_t(std::nearbyint(size * 0x1p24f)));
  const uint32_t bits = bit_cast<uint32_t>(size) - (112u << 23);
  return uint16_t(sign | (bits + 0xFFFu + (bits >> 13 & 1u)) >> 13);
}

// Stored tables depend on this formula: rows that they lack are made by it.
template <class Convert>
void draw(uint64_t key, int64_t id, int dim, char* out, Convert convert) {
  const uint64_t row = rounding::mix(key + rounding::kGolden * uint64_t(id));
  const float bound = float(1 / std::sqrt(double(dim)));
  const auto put = [&](int column, uint32_t bits) TBEGEN_LAMBDA {
    const auto value = convert(float(int32_t(bits >> 8 | 1u) - (1 << 23)) * 0x1p-23f * bound);
    std::memcpy(out + column * sizeof value, &value, sizeof value);
  };
  for (int column = 0; column < dim; column += 2) {
    const uint64_t bits = rounding::mix(row + rounding::kGolden * uint64_t(column / 2 + 1));
    put(column, uint32_t(bits));
    if (column + 1 < dim) put(column + 1, uint32_t(bits >> 32));
  }
}

}  // namespace

Slab::Slab(Layout layout)
    : layout_(std::move(layout)), offsets_{sizeof(Header)}, columns_(layout_.column_bytes.size()) {
  for (size_t bytes : layout_.column_bytes) offsets_.push_back(offsets_.back() + bytes);
}

void Slab::grow(int64_t capacity) {
  ++moves_;
  for (int c = 0; c < columns(); ++c) columns_[c].grow(capacity * column_bytes(c));
  ids_.grow(capacity * sizeof(int64_t));
  headers_.grow(capacity * sizeof(Header));
  marks_.grow(capacity / 8 + sizeof(uint64_t));
  capacity_ = capacity;
}

void Slab::discard_from(int64_t slot) {
  for (int c = 0; c < columns(); ++c) columns_[c].discard_from(slot * column_bytes(c));
  ids_.discard_from(slot * sizeof(int64_t));
  headers_.discard_from(slot * sizeof(Header));
}

void Slab::pack(Slot slot, char* record) const {
  Header stored = header(slot);
  stored.flags = 0;
  std::memcpy(record, &stored, sizeof stored);
  for (int c = 0; c < columns(); ++c) {
    std::memcpy(record + offsets_[c], at(c, slot), column_bytes(c));
  }
}

void Slab::unpack(const char* record, Slot slot) {
  const uint32_t flags = header(slot).flags;
  std::memcpy(&header(slot), record, sizeof(Header));
  header(slot).flags = flags;
  for (int c = 0; c < columns(); ++c) {
    std::memcpy(at(c, slot), record + offsets_[c], column_bytes(c));
  }
}

void Slab::first_value(int column, int64_t id, char* out) const {
  if (column > 0) {
    std::memcpy(out, &layout_.first_state[offsets_[column] - offsets_[1]], column_bytes(column));
  } else if (layout_.dtype == Dtype::kFloat32) {
    draw(key_, id, layout_.dim, out, [](float x) { return x; });
  } else if (layout_.dtype == Dtype::kFloat16) {
    draw(key_, id, layout_.dim, out, to_nearest_float16);
  } else {
    draw(key_, id, layout_.dim, out,
         [](float x) { return uint16_t(rounding::to_nearest_bfloat16<uint32_t>(x)); });
  }
}

}  // namespace tbegen::kv
