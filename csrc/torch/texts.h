// Strings as arguments of ops.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>
#include <vector>

namespace tbegen {

// torch 2.13's own conversion to std::string leaks a copy, so ops take the handles and free them.
using Texts = std::vector<StringHandle>;

inline std::vector<std::string> take_texts(const Texts& handles) {
  std::vector<std::string> texts;
  for (const StringHandle handle : handles) {
    const char* data;
    size_t length;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    texts.emplace_back(data, length);
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  }
  return texts;
}

}  // namespace tbegen
