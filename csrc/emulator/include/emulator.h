// What the emulator offers beyond CUDA's interface.
#pragma once

#include <cstddef>

#pragma GCC visibility push(hidden)
namespace tbegen::emulator {

// Fills memory, at once, with 0x7fff in every 16 bits: NaN in each float format, and a huge index.
void poison(void* memory, size_t bytes);

}  // namespace tbegen::emulator
#pragma GCC visibility pop
