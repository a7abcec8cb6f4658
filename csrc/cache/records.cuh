// Copying records, for kernels.
#pragma once

#include "cache/pool.h"
#include "cuda/warp.cuh"

namespace tbegen::cache {

// One record, or none.
struct Record {
  const Records* records;
  int64_t row;

  TBEGEN_INLINE char* field(int f) const {
    return records ? records->fields[f] + row * records->strides[f] : nullptr;
  }
};

template <class Word>
TBEGEN_INLINE void shift_words(char* out, char* slot, const char* in, int bytes) {
  for (int at = lane_in_warp() * sizeof(Word); at < bytes; at += kWarp * sizeof(Word)) {
    Word& word = *reinterpret_cast<Word*>(slot + at);
    Word loaded{};
    if (in) loaded = *reinterpret_cast<const Word*>(in + at);
    if (out) *reinterpret_cast<Word*>(out + at) = word;
    if (in) word = loaded;
  }
}

// Copies `slot` to `out`, and then `in` to `slot`. The whole warp calls this.
TBEGEN_INLINE void shift_record(const Pool& pool, Record out, Record slot, Record in) {
  for (int f = 0; f < pool.fields; ++f) {
    char *const to = out.field(f), *const held = slot.field(f), *const from = in.field(f);
    const int bytes = pool.bytes[f];
    const uintptr_t bits = uintptr_t(to) | uintptr_t(held) | uintptr_t(from) | uintptr_t(bytes);
    if (bits % 16 == 0) {
      shift_words<uint4>(to, held, from, bytes);
    } else if (bits % 4 == 0) {
      shift_words<uint32_t>(to, held, from, bytes);
    } else if (bits % 2 == 0) {
      shift_words<uint16_t>(to, held, from, bytes);
    } else {
      shift_words<uint8_t>(to, held, from, bytes);
    }
  }
}

TBEGEN_INLINE unsigned long long record_bytes(const Pool& pool) {
  int bytes = 0;
  for (int f = 0; f < pool.fields; ++f) bytes += pool.bytes[f];
  return bytes;
}

}  // namespace tbegen::cache
