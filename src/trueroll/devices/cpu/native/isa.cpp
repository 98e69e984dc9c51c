#include "context.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace trueroll {

extern const Primitives primitives_portable, primitives_avx2, primitives_avx512, primitives_avx512bf16, primitives_neon;
extern const ExactSums exact_sums_portable, exact_sums_avx2, exact_sums_avxvnni, exact_sums_avx512,
    exact_sums_avx512vnni, exact_sums_neon;
extern const GradientLoops gradient_loops_portable, gradient_loops_avx2, gradient_loops_avx512, gradient_loops_neon;

#if defined(TRUEROLL_EMULATED)  // For tests: the wider instructions are compiled as plain C++.
#define HAS(feature) true
static bool has_avx_vnni() { return true; }
#elif defined(__x86_64__)
#define HAS __builtin_cpu_supports
static bool has_avx_vnni() {  // Older compilers have no name for it.
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1u << 4;
}
#endif

std::vector<Isa> available_isas() {
  std::vector<Isa> found{{"portable", &primitives_portable, &exact_sums_portable, &gradient_loops_portable}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (HAS("avx2") && HAS("fma")) {
    found.push_back({"avx2", &primitives_avx2, &exact_sums_avx2, &gradient_loops_avx2});
    if (has_avx_vnni()) found.push_back({"avxvnni", &primitives_avx2, &exact_sums_avxvnni, &gradient_loops_avx2});
  }
  if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) {
    found.push_back({"avx512", &primitives_avx512, &exact_sums_avx512, &gradient_loops_avx512});
    const ExactSums* exact_sums = HAS("avx512vnni") ? &exact_sums_avx512vnni : &exact_sums_avx512;
    if (HAS("avx512vnni")) found.push_back({"avx512vnni", &primitives_avx512, exact_sums, &gradient_loops_avx512});
    if (HAS("avx512bf16")) found.push_back({"avx512bf16", &primitives_avx512bf16, exact_sums, &gradient_loops_avx512});
  }
#else
  found.push_back({"neon", &primitives_neon, &exact_sums_neon, &gradient_loops_neon});
#endif
  return {found.rbegin(), found.rend()};
}

}  // namespace trueroll
