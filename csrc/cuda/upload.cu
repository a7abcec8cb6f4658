#include "cuda/launch.h"

namespace tbegen::cuda {
namespace {

struct Words {
  uint64_t at[500];  // a kernel takes 4 KB of arguments
};

__global__ void write_words(const __grid_constant__ Words words, uint64_t* to) {
  to[threadIdx.x] = words.at[threadIdx.x];
}

}  // namespace

void upload(cudaStream_t stream, void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += sizeof(Words)) {
    const size_t part = std::min(sizeof(Words), bytes - done);
    Words words{};
    memcpy(words.at, static_cast<const char*>(from) + done, part);
    launch("describe the tables", write_words, {1, ceil_div(int(part), 8)}, stream, words,
           static_cast<uint64_t*>(to) + done / 8);
  }
}

}  // namespace tbegen::cuda
