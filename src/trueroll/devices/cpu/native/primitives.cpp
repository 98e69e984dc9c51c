// Arithmetic 1, and the sampler's loops. The order of its sums is part of the interface, and never changes.
//
// Products: one fp32 chain of fused multiply-adds over k, from +0, in pairs, the odd index first
//   (1, 0, 3, 2, ...). Lanes and threads run across outputs, never across k.
// Row sums: 16 lanes by index, then the tree (i, i + 8), (i, i + 4), (i, i + 2), (i, i + 1).
// bf16: round to nearest even; below 2^-50 is zero. No chain of such products can reach the denormals, at
//   whose edge x86 and Arm flush differently.
// exp: 0 below -40, else 2^n times the Taylor polynomial of degree 6 in the remainder.
//
// Nothing here may instantiate a library template: the linker could pick this file's copy, with its wider
// instructions, for every caller.
#include "primitives.h"

#include "lanes.h"

namespace trueroll {
namespace {

constexpr int kParts = kBlock / kWidth;  // Vectors per block.

INLINE Vec without_tiny(Vec x) { return magnitude(x) < 0x1p-50f ? Vec{} : x; }
INLINE Vec nearest_bf16(Vec x) { return Vec((Bits(x) + 0x7fffu + (Bits(x) >> 16 & 1u)) & 0xffff0000u); }

INLINE float sum_lanes(const Vec (&parts)[kParts]) {
  float lanes[kBlock];
  __builtin_memcpy(lanes, parts, sizeof lanes);
  UNROLL for (int step = kBlock / 2; step > 0; step /= 2) {
    UNROLL for (int i = 0; i < step; ++i) lanes[i] += lanes[i + step];
  }
  return lanes[0];
}

INLINE Vec gated(Activation activation, Vec gate, Vec up) {
  if (activation == Activation::kSilu) return times_sigmoid(gate, gate) * up;
  return times_sigmoid(gate, gate * fused(gate * gate, splat(kGeluCubic), splat(kGeluLinear))) * up;
}

// For the input of a function that saturates, and so would turn an overflow into a sound-looking value.
INLINE Vec finite_or_nan(Vec x) { return magnitude(x) < kInfinity ? x : splat(__builtin_nanf("")); }

INLINE bool rounds(Dtype dtype) { return dtype == Dtype::kBfloat16; }

// Writes vector `part` of one operand block's row.
INLINE void put(Dtype dtype, char* row, int part, Vec x) {
  if (rounds(dtype) && kPairs) return write_bf16(row + part * kWidth * 2, x);
  write(row + part * kWidth * 4, rounds(dtype) ? nearest_bf16(x) : x);
}

// ---- Matmul ----

// Advances R x V running sums over one block.
template <Product P, int R, int V>
INLINE void chain_block(Vec (&sums)[R][V], const char* x, const char* w) {
  constexpr int kRow = kPanel * 4, kVector = kWidth * 4;
  if constexpr (P == Product::kBf16 && kPairs) {
    UNROLL for (int pair = 0; pair < kBlock / 2; ++pair) {
      UNROLL for (int r = 0; r < R; ++r) {
        Bits both = Bits{} + read<uint32_t>(x + r * kBlock * 2 + pair * 4);
        UNROLL for (int v = 0; v < V; ++v) {
          sums[r][v] = dot_pairs(read<Bits>(w + pair * kRow + v * kVector), both, sums[r][v]);
        }
      }
    }
  } else {
    asm("" : "+r"(x), "+r"(w));  // Two bases with fixed offsets, not a pointer per load.
    UNROLL_PAIRS for (int pair = 0; pair < kBlock / 2; ++pair) {
      UNROLL for (int odd = 1; odd >= 0; --odd) {
        Vec weights[V];
        UNROLL for (int v = 0; v < V; ++v) {
          Bits word = read<Bits>(w + (P == Product::kWide ? 2 * pair + odd : pair) * kRow + v * kVector);
          weights[v] = Vec(P == Product::kWide ? word : odd ? word & 0xffff0000u : word << 16);
        }
        UNROLL for (int r = 0; r < R; ++r) {
          Vec input = splat(read<float>(x + (r * kBlock + 2 * pair + odd) * 4));
          UNROLL for (int v = 0; v < V; ++v) {
            sums[r][v] = P == Product::kBf16 ? fused_bf16(weights[v], input, sums[r][v])
                                             : fused_onto(weights[v], input, sums[r][v]);
          }
        }
        asm volatile("" ::: "memory");  // Reload the words: holding them would spill a sum.
      }
    }
  }
}

constexpr int vectors_for(int rows) {
  int vectors = kPanel / kWidth;
  while (vectors > 2 && rows * vectors > kSums - 2) vectors /= 2;
  return kWidth == 4 && vectors == 2 && rows * 4 <= kSums ? 4 : vectors;
}

template <Product P, int R>
void tile_of(const Tile& tile) {
  constexpr int V = vectors_for(R), kPasses = kPanel / (V * kWidth);
  constexpr int kBlockBytes = kBlock * kPanel * (P == Product::kWide ? 4 : 2);
  const Tile t = tile;
  // With few rows the memory sets the pace, and it serves several streams faster than one.
  constexpr int kStreams = R <= 2 ? 4 : R <= 4 ? 2 : 1;
  const int lines = (t.ahead_lines + kPasses * kStreams - 1) / (kPasses * kStreams);
  const size_t stream = size_t(lines) * kPasses * t.blocks * kLine;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(t.ahead);  // May run past any allocation.
  for (int column = 0; column < kPanel; column += V * kWidth) {
    Vec sums[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = t.carry ? read<Vec>(t.out + r * t.out_stride + column + v * kWidth) : Vec{};
      }
    }
    const int32_t* run = t.runs;
    const char* w = nullptr;
    for (int block = 0, left = 0; block < t.blocks; ++block, --left, w += kBlockBytes) {
      if (left == 0) w = t.w + *run++ * t.run_stride, left = t.run_blocks;
      for (int i = 0; i < lines; ++i, ahead += kLine) {
        UNROLL for (int s = 0; s < kStreams; ++s) __builtin_prefetch(reinterpret_cast<void*>(ahead + s * stream), 0, 2);
      }
      chain_block<P>(sums, t.x + block * t.x_stride, w + column * 4);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) write(t.out + r * t.out_stride + column + v * kWidth, sums[r][v]);
    }
  }
}

template <int R = kTileRows>
void tile(Product product, int rows, const Tile& t) {
  if constexpr (R > 1) {
    if (rows < R) return tile<R - 1>(product, rows, t);
  }
  switch (product) {
    case Product::kBf16: return tile_of<Product::kBf16, R>(t);
    case Product::kNarrow: return tile_of<Product::kNarrow, R>(t);
    case Product::kWide: return tile_of<Product::kWide, R>(t);
  }
}

INLINE Vec biased(const float* row, const float* bias, int column) {
  return bias ? read<Vec>(row + column) + read<Vec>(bias + column) : read<Vec>(row + column);
}

void finish(const float* tile, int rows, int columns, const float* bias, bool add, float* y, size_t stride) {
  for (int r = 0; r < rows; ++r, tile += kPanel, y += stride) {
    for (int i = 0; i < columns; i += kWidth) {
      Vec value = biased(tile, bias, i);
      store(y + i, columns - i, add ? value + load(y + i, columns - i) : value);
    }
  }
}

void finish_gated(Dtype dtype, Activation activation, const float* tile, int rows, const float* bias, char* operand,
                  size_t stride) {
  for (int r = 0; r < rows; ++r, tile += kPanel, operand += stride) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      Vec y = gated(activation, biased(tile, bias, part * kWidth), biased(tile, bias, kBlock + part * kWidth));
      put(dtype, operand, part, rounds(dtype) ? without_tiny(y) : y);
    }
  }
}

// ---- Layouts ----

void to_operand(Dtype dtype, const float* x, int n, char* operand, size_t stride) {
  for (int i = 0; i < n; operand += stride) {
    UNROLL for (int part = 0; part < kParts; ++part, i += kWidth) {
      Vec value = i < n ? load(x + i, n - i) : Vec{};
      put(dtype, operand, part, rounds(dtype) ? without_tiny(value) : value);
    }
  }
}

void round_bf16(float* x, int n) {
  for (int i = 0; i < n; i += kWidth) {
    Vec value = load(x + i, n - i);
    store(x + i, n - i, value == value ? nearest_bf16(without_tiny(value)) : value);
  }
}

void to_column(bool narrow, const float* x, int n, char* panel, int column) {
  const uint32_t* from = reinterpret_cast<const uint32_t*>(x);
  uint32_t* to = reinterpret_cast<uint32_t*>(panel) + column;
  if (!narrow) {
    for (int k = 0; k < n; ++k) to[size_t(k) * kPanel] = from[k];
    return;
  }
  for (int pair = 0; pair < n / 2; ++pair) to[size_t(pair) * kPanel] = from[2 * pair + 1] | from[2 * pair] >> 16;
  if (n % 2) to[size_t(n / 2) * kPanel] = from[n - 1] >> 16;
}

void to_row(bool narrow, const float* x, int n, char* panels, size_t stride, int k) {
  for (int i = 0; i < n; i += kWidth) {
    char* to = panels + i / kPanel * stride + ((narrow ? k / 2 : k) * kPanel + i % kPanel) * 4;
    Bits value = Bits(load(x + i, n - i)), old = read<Bits>(to);
    write(to, !narrow ? value : k % 2 ? value | (old & 0xffffu) : value >> 16 | (old & 0xffff0000u));
  }
}

void widen(const uint16_t* bf16, int n, float* y) {
  for (int i = 0; i < n; ++i) write(y + i, uint32_t(bf16[i]) << 16);
}

bool finite(const float* x, int n) {
  uint32_t overflow = 0;
  for (int i = 0; i < n; ++i) overflow |= (read<uint32_t>(x + i) & 0x7f800000u) + 0x00800000u;
  return !(overflow >> 31);
}

// A sum of position-keyed bijections: any one changed value changes it.
uint32_t checksum(const float* x, int n) {
  uint32_t sum = 0;
  for (int i = 0; i < n; ++i) {
    uint32_t h = read<uint32_t>(x + i) + uint32_t(i) * 0x9e3779b1u;
    h = (h ^ h >> 16) * 0x85ebca6bu;
    sum += h ^ h >> 13;
  }
  return sum;
}

// ---- Rows ----

void swiglu(Activation activation, const float* gate, const float* up, int n, float* y) {
  for (int i = 0; i < n; i += kWidth) store(y + i, n - i, gated(activation, load(gate + i, n - i), load(up + i, n - i)));
}

void gate(const float* x, const float* gates, int n, float* y) {
  for (int i = 0; i < n; i += kWidth) {
    store(y + i, n - i, times_sigmoid(load(x + i, n - i), finite_or_nan(load(gates + i, n - i))));
  }
}

void gelu(const float* x, const float* polynomial, int terms, int n, float* y) {
  for (int i = 0; i < n; i += kWidth) {
    const Vec value = load(x + i, n - i);
    Vec sum = splat(polynomial[0]);
    for (int term = 1; term < terms; ++term) sum = fused(value * value, sum, splat(polynomial[term]));
    store(y + i, n - i, times_sigmoid(value, value * sum));
  }
}

void add_scaled(const float* x, float factor, int n, float* y) {
  for (int i = 0; i < n; i += kWidth) store(y + i, n - i, fused(load(x + i, n - i), splat(factor), load(y + i, n - i)));
}

void add_products(const float* x, const float* factors, int n, float* y) {
  for (int i = 0; i < n; i += kWidth) {
    store(y + i, n - i, fused(load(x + i, n - i), load(factors + i, n - i), load(y + i, n - i)));
  }
}

void rms_norm(const float* x, const float* weight, int n, float eps, float* y) {
  Vec squares[kParts] = {};
  for (int i = 0; i < n;) {
    UNROLL for (int part = 0; part < kParts; ++part, i += kWidth) {
      Vec value = i < n ? load(x + i, n - i) : Vec{};
      squares[part] = fused(value, value, squares[part]);
    }
  }
  float scale = 1.f / __builtin_sqrtf(sum_lanes(squares) / float(n) + eps);
  for (int i = 0; i < n; i += kWidth) store(y + i, n - i, load(x + i, n - i) * scale * load(weight + i, n - i));
}

void rotate(float* x, const float* cos, const float* sin, int half) {
  for (int i = 0; i < half; i += kWidth) {
    int n = half - i;
    Vec a = load(x + i, n), b = load(x + half + i, n), c = load(cos + i, n), s = load(sin + i, n);
    store(x + i, n, a * c - b * s);
    store(x + half + i, n, b * c + a * s);
  }
}

// Adding zero turns -0 into +0.
void divide(const float* x, float divisor, int n, float* y) {
  for (int i = 0; i < n; i += kWidth) store(y + i, n - i, load(x + i, n - i) / divisor + 0.f);
}

float softmax(Dtype dtype, float* scores, int first, int end, int blocks, float scale, char* operand, size_t stride) {
  const int n = blocks * kBlock;
  for (int i = 0; i < first; ++i) scores[i] = -kInfinity;
  for (int i = end; i < n; ++i) scores[i] = -kInfinity;
  Vec best = splat(-kInfinity);
  for (int i = 0; i < n; i += kWidth) best = larger(read<Vec>(scores + i), best);
  float lanes[kWidth];
  write(lanes, best);
  UNROLL for (int step = kWidth / 2; step > 0; step /= 2) {
    UNROLL for (int i = 0; i < step; ++i) lanes[i] = lanes[i] > lanes[i + step] ? lanes[i] : lanes[i + step];
  }
  const Vec peak = splat(lanes[0]);
  Vec sums[kParts] = {};
  for (int i = 0; i < n; operand += stride) {
    UNROLL for (int part = 0; part < kParts; ++part, i += kWidth) {
      Vec weight = exp_negative((read<Vec>(scores + i) - peak) * scale);
      sums[part] += weight;
      put(dtype, operand, part, weight);  // At least exp(-40), which is still clear of the denormals.
    }
  }
  return sum_lanes(sums);
}

// ---- Gated DeltaNet ----

// log(1 + e) = 2 * atanh(e / (2 + e)), by its series.
INLINE Vec softplus(Vec x) {
  const Vec e = exp_negative(-magnitude(x)), s = e / (2.f + e);
  Vec series = splat(2.f / 13);
  UNROLL for (int odd = 11; odd > 0; odd -= 2) series = fused(series, s * s, splat(2.f / float(odd)));
  return fused(series, s, larger(x, Vec{}));
}

void decays(const float* a, const float* a_log, const float* dt_bias, int n, float* y) {
  for (int i = 0; i < n; i += kWidth) {
    const Vec log = load(a_log + i, n - i), e = exp_negative(-magnitude(log)), rate = log > 0.f ? 1.f / e : e;
    const Vec step = softplus(finite_or_nan(load(a + i, n - i) + load(dt_bias + i, n - i)));
    store(y + i, n - i, exp_negative(-(rate * step)));
  }
}

// The sum of term(0), ..., term(n - 1) for a power of two: the second half is added to the first, again and again.
// The first three such steps stay in registers.
template <class Term>
INLINE Vec tree_of(int n, const Term& term) {
  Vec sums[kMaxKeyDim / 8];
  if (n < 8) {
    for (int i = 0; i < n; ++i) sums[i] = term(i);
  } else {
    n /= 8;
    for (int i = 0; i < n; ++i) {
      Vec four[4];
      UNROLL for (int j = 0; j < 4; ++j) four[j] = term(i + j * n) + term(i + (j + 4) * n);
      sums[i] = (four[0] + four[2]) + (four[1] + four[3]);
    }
  }
  while ((n /= 2) > 0) {
    for (int i = 0; i < n; ++i) sums[i] += sums[i + n];
  }
  return sums[0];
}

// Values are independent, so one vector of them takes every token while its part of the state is in L1.
void recur(const Recurrence& given) {
  const Recurrence r = given;
  for (int value = 0; value < r.value_dim; value += kWidth) {
    float* state = r.state + size_t(value / kBlock) * r.key_dim * kBlock + value % kBlock;
    for (size_t t = 0; t < size_t(r.tokens); ++t) {
      const float *q = r.q + t * r.stride, *k = r.k + t * r.stride;
      const float beta = r.beta[t * r.stride], decay = r.decay[t * r.stride];
      const Vec recalled = tree_of(r.key_dim, [&](int i) { return read<Vec>(state + i * kBlock) * decay * k[i]; });
      const Vec delta = (load(r.v + t * r.stride + value, r.value_dim - value) - recalled) * beta;
      const Vec y = tree_of(r.key_dim, [&](int i) {
        const Vec updated = fused(delta, splat(k[i]), read<Vec>(state + i * kBlock) * decay);
        write(state + i * kBlock, updated);
        return updated * q[i];
      });
      store(r.y + t * r.y_stride + value, r.value_dim - value, y);
    }
  }
}

// ---- Sampling ----

void restrict_to(const uint8_t* bits, int n, float* z) {
  Bits lane_bits;
  UNROLL for (int lane = 0; lane < kWidth; ++lane) lane_bits[lane] = 1u << lane;
  int i = 0;
  for (; i + 32 <= n; i += 32) {
    const uint32_t word = read<uint32_t>(bits + i / 8);
    UNROLL for (int lane = 0; lane < 32; lane += kWidth) {
      write(z + i + lane, (lane_bits & word >> lane) != 0 ? read<Vec>(z + i + lane) : splat(-kInfinity));
    }
  }
  for (; i < n; ++i) z[i] = bits[i / 8] >> i % 8 & 1 ? z[i] : -kInfinity;
}

bool peaks(const float* z, int n, float* peaks, int buckets) {
  for (int b = 0; b < buckets; ++b) peaks[b] = -kInfinity;
  unsigned usable = (1u << kWidth) - 1;
  for (int i = 0, b = 0; i < n; i += kWidth, b = b + kWidth == buckets ? 0 : b + kWidth) {
    Vec value = load(z + i, n - i, -kInfinity);
    usable &= lanes_at_least(splat(__FLT_MAX__), value);
    write(peaks + b, larger(value, read<Vec>(peaks + b)));
  }
  return usable == (1u << kWidth) - 1;
}

int at_least(const float* z, int n, float floor, int32_t* ids) {
  int count = 0;
  for (int i = 0; i < n; i += kWidth) {
    unsigned lanes = lanes_at_least(load(z + i, n - i, __builtin_nanf("")), splat(floor));
    if (!lanes) continue;
    // Inside a grammar's string most ids pass, in no pattern that a branch could predict.
    for (int lane = 0; lane < kWidth && i + lane < n; ++lane) ids[count] = i + lane, count += lanes >> lane & 1;
  }
  return count;
}

void exp_below(const float* z, int n, float peak, float* y) {
  for (int i = 0; i < n; i += kWidth) store(y + i, n - i, exp_negative(load(z + i, n - i, peak) - peak));
}

uint64_t mass(const float* z, int n, float peak) {
  Ints high{}, low{};  // 20 bits of each mass apiece.
  for (int i = 0; i < n; i += kWidth) {
    Vec scaled = exp_negative(load(z + i, n - i, -kInfinity) - peak) * 0x1p20f;
    Ints whole = __builtin_convertvector(scaled, Ints);
    high += whole;
    low += __builtin_convertvector((scaled - __builtin_convertvector(whole, Vec)) * 0x1p20f, Ints);
  }
  uint64_t total = 0;
  for (int i = 0; i < kWidth; ++i) total += (uint64_t(high[i]) << 20) + uint64_t(low[i]);
  return total;
}

}  // namespace

extern const Primitives TABLE;
const Primitives TABLE = {
    kTileRows, kPairs ? 2 : 4, tile<>, finish, finish_gated, swiglu, gate, gelu, add_scaled, add_products, decays, recur,
    to_operand, round_bf16, to_column, to_row, widen, finite, checksum, rms_norm, rotate, divide, softmax,
    restrict_to, peaks, at_least, exp_below, mass,
};

}  // namespace trueroll
