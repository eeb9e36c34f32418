// Each client's left.T @ right, for any sizes, where the result is far larger than the cache.
// BLAS zeroes such a result first and waits for memory meanwhile; this fetches it during the arithmetic.
// It includes nothing of torch's, and so compiles quickly. T is defined by the caller.
#include <algorithm>
#include <cstdint>
#include <cstring>

namespace {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index BYTES = 64;
#elif defined(__AVX__)
constexpr Index BYTES = 32;
#else
constexpr Index BYTES = 16;
#endif
typedef T Vec __attribute__((vector_size(BYTES), aligned(sizeof(T)), may_alias));
constexpr Index V = BYTES / sizeof(T), LINE = 64;

// R rows of c[M, N] from a[K, M] and b[K, N], two vectors wide at a time. N is at least that.
template <Index R>
void strip(const T* a, const T* b, T* c, Index M, Index N, Index K, const T* next) {
  const char* ahead = reinterpret_cast<const char*>(next);
  for (Index start = 0; start < N; start += 2 * V, ahead += R * 2 * BYTES) {
    // Into the second-level cache: `b` fills the first.
    for (Index byte = 0; byte < R * 2 * BYTES; byte += LINE) __builtin_prefetch(ahead + byte, 0, 2);
    // The last tile overlaps the one before, which needs no mask.
    const Index n = std::min(start, N - 2 * V);
    Vec low[R] = {}, high[R] = {};
    const T *left = a, *right = b + n;
#pragma GCC unroll 2
    for (Index k = 0; k < K; ++k, left += M, right += N) {
      const Vec first = *(const Vec*)right, second = *(const Vec*)(right + V);
#pragma GCC unroll 6
      for (Index r = 0; r < R; ++r) low[r] += left[r] * first, high[r] += left[r] * second;
    }
#pragma GCC unroll 6
    for (Index r = 0; r < R; ++r) *(Vec*)(c + r * N + n) = low[r], *(Vec*)(c + r * N + n + V) = high[r];
  }
}

}  // namespace

// Each client has three `spans`: its position, and the start and the stop of its rows of the factors.
// `step` is the distance between two clients in `out`. All else is contiguous.
extern "C" void kernel(const T* left, const T* right, T* out, const int64_t* spans, int64_t count,
                       int64_t M, int64_t N, int64_t step, int64_t threads) {
  constexpr decltype(&strip<1>) strips[] = {strip<1>, strip<2>, strip<3>, strip<4>, strip<5>, strip<6>};
  const Index each = (M + 5) / 6, jobs = count * each;
  const auto place = [&](Index job) { return out + spans[job / each * 3] * step + job % each * 6 * N; };
#pragma omp parallel for num_threads(threads) schedule(static, 16)
  for (Index job = 0; job < jobs; ++job) {
    const Index start = spans[job / each * 3 + 1], stop = spans[job / each * 3 + 2], m = job % each * 6;
    strips[std::min<Index>(M - m, 6) - 1](left + start * M + m, right + start * N, place(job), M, N,
                                          stop - start, place(std::min(job + 1, jobs - 1)));
  }
}
