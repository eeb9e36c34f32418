// Batched products of small or skinny matrices, specialised for their sizes and strides.
// BLAS spends most of its time on such shapes in dispatch and packing.
#ifndef DIFFPARAMS_MATMUL_H
#define DIFFPARAMS_MATMUL_H

#include <torch/csrc/inductor/cpp_prefix.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/util/Unroll.h>
#include <vector>
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace diffparams {
namespace {

using Index = int64_t;

// The largest tile of at most `most` that splits `total` evenly.
constexpr Index balanced(Index total, Index most) {
  const Index tiles = (total + most - 1) / most;
  return (total + tiles - 1) / tiles;
}

// `to` gets the transpose of the Block's ROWS x COLUMNS entries of `from`.
template <typename T>
struct Block {
  static constexpr Index ROWS = 8, COLUMNS = 8;
  static void transpose(const T* from, Index step, T* to, Index to_step) {
    at::vec::transpose_mxn<T, ROWS, COLUMNS>(from, step, to, to_step);
  }
};

#ifdef CPU_CAPABILITY_AVX512
// There torch pads every block to 16 x 16, in memory, which takes longer than a small product.
template <>
struct Block<float> {
  static constexpr Index ROWS = 8, COLUMNS = 4;
  static C10_ALWAYS_INLINE void transpose(const float* from, Index step, float* to, Index to_step) {
    __m256 r[4];
    c10::ForcedUnroll<4>{}(
        [&](auto i) { r[i] = _mm256_loadu2_m128(from + (i + 4) * step, from + i * step); });
    const __m256 front[] = {_mm256_unpacklo_ps(r[0], r[1]), _mm256_unpackhi_ps(r[0], r[1])};
    const __m256 back[] = {_mm256_unpacklo_ps(r[2], r[3]), _mm256_unpackhi_ps(r[2], r[3])};
    c10::ForcedUnroll<2>{}([&](auto i) {
      _mm256_storeu_ps(to + 2 * i * to_step, _mm256_shuffle_ps(front[i], back[i], 0x44));
      _mm256_storeu_ps(to + (2 * i + 1) * to_step, _mm256_shuffle_ps(front[i], back[i], 0xee));
    });
  }
};
#endif

// a[M, K] @ b[K, N], where AM, AK, BK and BN are the strides.
template <typename T, Index M, Index N, Index K, Index AM, Index AK, Index BK, Index BN>
struct Product {
  using Vec = at::vec::Vectorized<T>;
  static constexpr Index V = Vec::size();
  // A tile's sums take three quarters of the registers, of which AVX-512 has twice as many.
  static constexpr Index SUMS = sizeof(T) * V == 64 ? 24 : 12;
  // Long rows of `a` and columns of `b` that are both contiguous make dot products.
  static constexpr bool DOTS = AK == 1 && BK == 1 && K >= 16 * V;
  // Otherwise rows of `b` are scaled and added, from a copy if they are strided or too short.
  static constexpr bool PACKED = !DOTS && (BN != 1 || N < V);
  static constexpr Index WIDTH = N < V ? V : N;
  static constexpr Index ROW = PACKED ? WIDTH : BK;

  static void pack(const T* b, T* packed) {
    using B = Block<T>;
    if constexpr (BK == 1 && K >= B::COLUMNS && N >= B::ROWS) {
      for (Index n = 0; n < N; n += B::ROWS)
        for (Index k = 0; k < K; k += B::COLUMNS) {
          const Index i = std::min(n, N - B::ROWS), j = std::min(k, K - B::COLUMNS);
          B::transpose(b + i * BN + j, BN, packed + j * WIDTH + i, WIDTH);
        }
    } else {
      for (Index k = 0; k < K; ++k)
        for (Index n = 0; n < N; ++n) packed[k * WIDTH + n] = b[k * BK + n * BN];
    }
  }

  // R rows by W vectors of `c`, held in registers. The last vector starts at LAST: at the edge of
  // the matrix it overlaps the one before, which needs no mask.
  template <Index R, Index W, Index LAST>
  static C10_ALWAYS_INLINE void tile(const T* __restrict a, const T* __restrict b, T* c) {
    if constexpr (N >= 16 * V)
      c10::ForcedUnroll<R>{}([&](auto r) { __builtin_prefetch(c + r * N + 8 * V, 1); });
    Vec sums[R * W];
    c10::ForcedUnroll<R * W>{}([&](auto i) { sums[i] = Vec(0); });
#pragma GCC unroll 1
    for (Index k = 0; k < K; ++k, a += AK, b += ROW) {
      // The hardware does not follow K streams at once.
      if constexpr (N >= 16 * V) __builtin_prefetch(b + 8 * V);
      Vec row[W];
      c10::ForcedUnroll<W>{}([&](auto w) { row[w] = Vec::loadu(b + (w == W - 1 ? LAST : w * V)); });
      c10::ForcedUnroll<R * W>{}(
          [&](auto i) { sums[i] = at::vec::fmadd(Vec(a[i / W * AM]), row[i % W], sums[i]); });
    }
    c10::ForcedUnroll<R * W>{}([&](auto i) {
      sums[i].store(c + i / W * N + (i % W == W - 1 ? LAST : i % W * V), std::min(N, V));
    });
  }

  template <Index ROWS, Index W, Index LAST>
  static void strip(const T* a, const T* b, T* c) {
    constexpr Index R = balanced(ROWS, std::min<Index>(SUMS / W, 10)), WHOLE = ROWS / R * R;
    for (Index m = 0; m < WHOLE; m += R) tile<R, W, LAST>(a + m * AM, b, c + m * N);
    if constexpr (WHOLE < ROWS) tile<ROWS - WHOLE, W, LAST>(a + WHOLE * AM, b, c + WHOLE * N);
  }

  template <Index R, Index C>
  static void dot_tile(const T* __restrict a, const T* __restrict b, T* c) {
    Vec sums[R * C];
    c10::ForcedUnroll<R * C>{}([&](auto i) { sums[i] = Vec(0); });
    const auto add = [&](Index k, Index count) {
      Vec left[R];
      c10::ForcedUnroll<R>{}([&](auto r) {
        left[r] = Vec::loadu(a + r * AM + k, count);
        __builtin_prefetch(a + (r + R) * AM + k);
      });
      c10::ForcedUnroll<R * C>{}([&](auto i) {
        sums[i] = at::vec::fmadd(left[i % R], Vec::loadu(b + i / R * BN + k, count), sums[i]);
      });
    };
#pragma GCC unroll 1
    for (Index k = 0; k + V <= K; k += V) add(k, V);
    if constexpr (K % V != 0) add(K / V * V, K % V);
    const auto plus = [](Vec& x, Vec& y) { return x + y; };
    c10::ForcedUnroll<R * C>{}(
        [&](auto i) { c[i % R * N + i / R] = at::vec::vec_reduce_all<T>(plus, sums[i]); });
  }

  template <Index R>
  static void dot_rows(const T* a, const T* b, T* c) {
    constexpr Index C = balanced(N, 5), WHOLE = N / C * C;
    for (Index n = 0; n < WHOLE; n += C) dot_tile<R, C>(a, b + n * BN, c + n);
    if constexpr (WHOLE < N) dot_tile<R, N - WHOLE>(a, b + WHOLE * BN, c + WHOLE);
  }

  template <Index ROWS>
  static void rows(const T* a, const T* b, T* c) {
    if constexpr (DOTS) {
      constexpr Index WHOLE = ROWS / 2 * 2;
      for (Index m = 0; m < WHOLE; m += 2) dot_rows<2>(a + m * AM, b, c + m * N);
      if constexpr (WHOLE < ROWS) dot_rows<ROWS - WHOLE>(a + WHOLE * AM, b, c + WHOLE * N);
    } else {
      constexpr Index VECTORS = (WIDTH + V - 1) / V;
      constexpr Index W = VECTORS % 2 == 0 && ROWS % 4 != 0 ? 2 : balanced(VECTORS, 3);
      constexpr Index EDGE = (VECTORS - 1) / W * W * V;
      for (Index n = 0; n < EDGE; n += W * V) strip<ROWS, W, (W - 1) * V>(a, b + n, c + n);
      strip<ROWS, VECTORS - EDGE / V, WIDTH - V - EDGE>(a, b + EDGE, c + EDGE);
    }
  }
};

// Page faults on a large fresh result cost more than the arithmetic, unless the pages are huge.
inline void prefer_huge_pages(void* start, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t PAGE = 4096;
  const uintptr_t first = reinterpret_cast<uintptr_t>(start) / PAGE * PAGE;
  if (bytes >= (size_t(4) << 20)) madvise(reinterpret_cast<void*>(first), bytes, MADV_HUGEPAGE);
#endif
}

// AB and BB are the strides between the matrices of the batch.
template <typename T, Index THREADS, Index BATCH, Index M, Index N, Index K, Index AB, Index AM,
          Index AK, Index BB, Index BK, Index BN>
void matmul(const T* a, const T* b, T* c) {
  using P = Product<T, M, N, K, AM, AK, BK, BN>;
  constexpr Index ROWS = std::min<Index>(M, 48), BLOCKS = (M + ROWS - 1) / ROWS;
  prefer_huge_pages(c, BATCH * M * N * sizeof(T));
  const auto work = [&](Index begin, Index end) {
    // For one small client, a call of malloc would take as long as the product.
    constexpr Index SIZE = P::PACKED ? K * P::WIDTH : 0;
    constexpr bool ON_STACK = SIZE * sizeof(T) <= 16384 && N >= P::V;
    alignas(64) T stack[ON_STACK ? SIZE + 1 : 1];
    std::vector<T> heap(ON_STACK ? 0 : SIZE);
    T* const packed = ON_STACK ? stack : heap.data();
    const T* source = nullptr;
    for (Index job = begin; job < end; ++job) {
      const Index i = job / BLOCKS, m = job % BLOCKS * ROWS;
      const T *left = a + i * AB + m * AM, *right = b + i * BB;
      if constexpr (P::PACKED) {
        if (source != right) P::pack(source = right, packed);
        right = packed;
      }
      if (m + ROWS <= M) P::template rows<ROWS>(left, right, c + (i * M + m) * N);
      else if constexpr (M % ROWS != 0) P::template rows<M % ROWS>(left, right, c + (i * M + m) * N);
    }
  };
  if constexpr (THREADS == 1) {
    work(0, BATCH * BLOCKS);
  } else {
#pragma omp parallel for num_threads(THREADS)
    for (Index t = 0; t < THREADS; ++t)
      work(BATCH * BLOCKS * t / THREADS, BATCH * BLOCKS * (t + 1) / THREADS);
  }
}

}  // namespace
}  // namespace diffparams
#endif
