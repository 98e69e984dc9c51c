// Prints this machine's peak GFLOPS (bf16 pairs where it has them) and its read bandwidth in GB/s.
// Usage: machine THREADS. speed.py compiles it for the host.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vec __attribute__((vector_size(kBytes)));
constexpr int kChains = kBytes == 32 ? 12 : 24;
volatile float sink;

template <class Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int round = 0; round < 10; ++round) {
    std::vector<std::thread> crew;
    auto start = std::chrono::steady_clock::now();
    for (int thread = 0; thread < threads; ++thread) crew.emplace_back(work, thread);
    for (auto& thread : crew) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int, char** argv) {
  const int threads = atoi(argv[1]), rounds = 20'000'000;
  int products = 1;
  const double computing = best_seconds(threads, [&](int thread) {
    Vec sums[kChains], x = Vec{} + sink;
    for (Vec& sum : sums) sum = Vec{} + sink;
    for (int i = 0; i < rounds; ++i) {
#pragma GCC unroll 24
      for (Vec& sum : sums) {
#if defined(__AVX512BF16__)
        sum = _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x));
#else
        sum = sum * x + x;
#endif
      }
    }
    for (Vec& sum : sums) sink = sum[0];
#if defined(__AVX512BF16__)
    if (thread == 0) products = 2;
#endif
  });

  // Far larger than any cache, and read as four streams a thread, which beats one.
  const size_t bytes = size_t(1) << 30, stream = bytes / kBytes / threads / 4;
  Vec* data = static_cast<Vec*>(aligned_alloc(2 << 20, bytes));
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  memset(data, 1, bytes);
  const double reading = best_seconds(threads, [&](int thread) {
    Vec sums[4] = {};
    for (size_t i = 0; i < stream; ++i) {
      for (int s = 0; s < 4; ++s) sums[s] += data[(thread * 4 + s) * stream + i];
    }
    for (Vec& sum : sums) sink = sum[0];
  });
  printf("%f %f\n", 2e-9 * threads * rounds * kChains * (kBytes / 4) * products / computing, 1e-9 * bytes / reading);
}
