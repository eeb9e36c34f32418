// Calls a graph's kernels on the addresses in a table, once for each of its rows.
#include <array>
#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <utility>

namespace {

template <std::size_t>
using Pointer = std::intptr_t;

// A kernel takes pointers alone, and the C calling conventions let it ignore any further ones.
template <std::size_t... I>
void call(std::intptr_t kernel, const std::intptr_t* arguments, std::index_sequence<I...>) {
  reinterpret_cast<void (*)(Pointer<I>...)>(kernel)(arguments[I]...);
}

thread_local std::string failure;

}  // namespace

extern "C" const char* last_failure() { return failure.c_str(); }

// `code` holds, per call: the kernel, the number of arguments, and a column and an offset for each.
// It ends with 0. Column -1 stands for `scratch`, and -2 for the address 0.
// Returns how many rows were done, which is fewer when it is time to look for Ctrl-C; or -1.
extern "C" std::int64_t run(const std::int64_t* code, const std::int64_t* table, std::int64_t rows,
                            std::int64_t columns, std::intptr_t scratch) {
  using Clock = std::chrono::steady_clock;
  const auto pause = Clock::now() + std::chrono::milliseconds(100);
  std::array<std::intptr_t, 512> arguments{};
  try {
    for (std::int64_t row = 1; row <= rows; ++row, table += columns) {
      for (const std::int64_t* at = code; *at;) {
        const std::int64_t kernel = *at++, count = *at++;
        for (std::int64_t i = 0; i < count; ++i, at += 2)
          arguments[i] = at[1] + (at[0] >= 0 ? table[at[0]] : at[0] == -1 ? scratch : 0);
        if (count <= 6) call(kernel, arguments.data(), std::make_index_sequence<6>());
        else if (count <= 48) call(kernel, arguments.data(), std::make_index_sequence<48>());
        else call(kernel, arguments.data(), std::make_index_sequence<512>());
      }
      if (row < rows && Clock::now() > pause) return row;
    }
  } catch (const std::exception& error) {
    failure = error.what();
    return -1;
  }
  return rows;
}
