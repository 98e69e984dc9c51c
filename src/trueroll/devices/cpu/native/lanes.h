// What the inner loops do with a vector, on any instruction set.
#pragma once
#include "vec.h"

namespace {

constexpr float kInfinity = __builtin_inff();

// The first n lanes, and `fill` in the rest.
INLINE Vec load(const float* x, int n, float fill = 0) {
  if (__builtin_expect(n >= kWidth, 1)) return read<Vec>(x);
  float lanes[kWidth];
  for (int i = 0; i < kWidth; ++i) lanes[i] = i < n ? x[i] : fill;
  return read<Vec>(lanes);
}

INLINE void store(float* y, int n, Vec value) {
  if (__builtin_expect(n >= kWidth, 1)) return write(y, value);
  float lanes[kWidth];
  write(lanes, value);
  for (int i = 0; i < n; ++i) y[i] = lanes[i];
}

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }

// Combines all lanes, for an operation whose order does not matter.
template <class Lane, class Vector, class Combine>
INLINE Lane fold(Vector x, const Combine& combine) {
  if constexpr (sizeof x > 16) {
    typedef Lane Half __attribute__((vector_size(sizeof(Vector) / 2)));
    Half halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return fold<Lane>(combine(halves[0], halves[1]), combine);
  } else {
    x = combine(x, Vector{x[2], x[3], x[0], x[1]});
    return combine(x, Vector{x[1], x[0], x[3], x[2]})[0];
  }
}

INLINE uint32_t lane_sum(Bits x) { return fold<uint32_t>(x, [](auto a, auto b) { return a + b; }); }
INLINE uint32_t largest_lane(Bits x) { return fold<uint32_t>(x, [](auto a, auto b) { return a > b ? a : b; }); }
INLINE float largest_lane(Vec x) { return fold<float>(x, [](auto a, auto b) { return a > b ? a : b; }); }

// For x <= 0. A NaN stays one.
INLINE Vec exp_negative(Vec x) {
  const Vec shifter = splat(0x1.8p23f);  // Adding it leaves the nearest integer in the low bits.
  Vec shifted = fused(x, splat(0x1.715476p0f), shifter);
  Vec n = shifted - shifter;
  Vec r = fused(n, splat(-0x1.7f7d1cp-20f), fused(n, splat(-0x1.62e4p-1f), x));
  Vec p = fused(splat(1.f / 720), r, splat(1.f / 120));
  p = fused(fused(fused(p, r, splat(1.f / 24)), r, splat(1.f / 6)), r, splat(0.5f));
  p = fused(fused(p, r, splat(1)), r, splat(1));
  return x < -40.f ? Vec{} : p * Vec((Bits(shifted) << 23) + 0x3f800000u);
}

INLINE Vec times_sigmoid(Vec x, Vec t) {
  Vec e = exp_negative(-magnitude(t));
  return (t < 0.f ? x * e : x) / (1.f + e);
}

// GELU by tanh is gate * sigmoid(kGeluCubic * gate^3 + kGeluLinear * gate).
constexpr float kGeluCubic = 0.07135481627f, kGeluLinear = 1.595769122f;

}  // namespace
