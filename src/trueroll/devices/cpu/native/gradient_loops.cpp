// Nothing here may instantiate a library template: the linker could pick this file's copy, with its wider
// instructions, for every caller.
#include "gradient_loops.h"

#include "lanes.h"

namespace trueroll {
namespace {

INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(ISA_PORTABLE)
  return a * b + sum;  // Such a CPU would emulate a fused one.
#else
  return fused_onto(a, b, sum);
#endif
}

INLINE float sum_of(Vec x) { return fold<float>(x, [](auto a, auto b) { return a + b; }); }

// ---- Matmul ----

constexpr int kTileVectors = kSums / kTileRows, kTileColumns = kTileVectors * kWidth;

// R rows and up to kTileColumns columns of c. With kAcross, a's rows are adjacent; otherwise its k are.
template <bool kAcross, int R>
NOINLINE void tile(const BlockProduct& p, const float* a, const float* b, float* c, int columns) {
  const size_t a_row = kAcross ? 1 : p.a_row, a_step = kAcross ? p.a_step : 1, b_step = p.b_step, c_row = p.c_row;
  UNROLL for (int r = 0; r < R; ++r) {
    for (int i = 0; i < kTileColumns; i += kLine / 4) __builtin_prefetch(c + r * c_row + i, 1);
  }
  Vec sums[R][kTileVectors] = {};
  int left = p.depth;
  do {
    Vec factors[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) factors[v] = read<Vec>(b + v * kWidth);
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec input = splat(a[r * a_row]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = multiply_add(factors[v], input, sums[r][v]);
    }
    a += a_step, b += b_step;
  } while (--left);
  const bool add = p.add;
  if (columns >= kTileColumns) {
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        float* to = c + r * c_row + v * kWidth;
        write(to, add ? sums[r][v] + read<Vec>(to) : sums[r][v]);
      }
    }
    return;
  }
  float edge[R][kTileColumns];
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) write(edge[r] + v * kWidth, sums[r][v]);
  }
  for (int r = 0; r < R; ++r, c += c_row) {
    for (int i = 0; i < columns; ++i) c[i] = add ? c[i] + edge[r][i] : edge[r][i];
  }
}

template <bool kAcross, int R = kTileRows>
INLINE void tile_of(int rows, const BlockProduct& p, const float* a, const float* b, float* c, int columns) {
  if constexpr (R > 1) {
    if (rows < R) return tile_of<kAcross, R - 1>(rows, p, a, b, c, columns);
  }
  tile<kAcross, R>(p, a, b, c, columns);
}

void multiply(const BlockProduct& p) {
  for (int column = 0; column < p.columns; column += kTileColumns) {
    const float* b = p.b + column / kPanel * p.b_panel + column % kPanel;
    for (int row = 0; row < p.rows; row += kTileRows) {
      float* c = p.c + row * p.c_row + column;
      if (p.a_step == 1) tile_of<false>(p.rows - row, p, p.a + row * p.a_row, b, c, p.columns - column);
      else tile_of<true>(p.rows - row, p, p.a + row, b, c, p.columns - column);
    }
  }
}

// ---- Rows ----

// Both activations are gate * sigmoid(t), where t is the gate itself or a cubic of it.
void swiglu(Activation activation, const float* x, const float* d_y, int n, float* d_x) {
  const bool silu = activation == Activation::kSilu;
  const float cubic = silu ? 0 : kGeluCubic, linear = silu ? 1 : kGeluLinear;
  for (int i = 0; i < n; i += kWidth) {
    const Vec gate = load(x + i, n - i), up = load(x + n + i, n - i), d = load(d_y + i, n - i);
    const Vec square = gate * gate * cubic, sigmoid = times_sigmoid(splat(1), gate * (square + linear));
    store(d_x + i, n - i, d * up * sigmoid * (1.f + gate * (1.f - sigmoid) * (3.f * square + linear)));
    store(d_x + n + i, n - i, d * gate * sigmoid);
  }
}

void rms_norm(const float* x, const float* weight, const float* d_y, int n, float eps, float* d_x, float* d_weight) {
  Vec squares{}, along{};
  for (int i = 0; i < n; i += kWidth) {
    const Vec value = load(x + i, n - i);
    squares += value * value;
    along += value * load(d_y + i, n - i) * load(weight + i, n - i);
  }
  const float scale = 1.f / __builtin_sqrtf(sum_of(squares) / float(n) + eps);
  const float mean_along = sum_of(along) * scale / float(n);
  for (int i = 0; i < n; i += kWidth) {
    const Vec unit = load(x + i, n - i) * scale, d = load(d_y + i, n - i);
    store(d_x + i, n - i, (d * load(weight + i, n - i) - unit * mean_along) * scale);
    store(d_weight + i, n - i, load(d_weight + i, n - i) + d * unit);
  }
}

void softmax(const ScoreColumns& given) {
  const ScoreColumns s = given;
  for (int query = 0; query < s.queries; query += kWidth) {
    const Ints first = read<Ints>(s.first + query), end = read<Ints>(s.end + query);
    float *const scores = s.scores + query, *const gradients = s.gradients + query;
    auto score = [&](int key) {
      return (first <= key) & (end > key) ? read<Vec>(scores + key * s.stride) : splat(-kInfinity);
    };
    Vec peak = splat(-kInfinity), total{}, mean{};
    for (int key = 0; key < s.keys; ++key) peak = larger(score(key), peak);
    for (int key = 0; key < s.keys; ++key) {
      const Vec weight = exp_negative((score(key) - peak) * s.scale);
      write(scores + key * s.stride, weight);
      total += weight, mean += weight * read<Vec>(gradients + key * s.stride);
    }
    const Vec inverse = 1.f / total;
    mean *= inverse;
    for (int key = 0; key < s.keys; ++key) {
      const Vec weight = read<Vec>(scores + key * s.stride) * inverse;
      write(scores + key * s.stride, weight);
      write(gradients + key * s.stride, weight * (read<Vec>(gradients + key * s.stride) - mean) * s.scale);
    }
  }
}

// Its exponential is 0 at the floor, which keeps 0 * -inf out of a product.
INLINE Vec log_probability(const float* z, int n, float peak, float log_total) {
  const Vec value = load(z, n, -kInfinity) - peak - log_total;
  return value < -1e4f ? splat(-1e4f) : value;
}

float entropy(const float* z, int n, float peak, float log_total) {
  Vec sum{};
  for (int i = 0; i < n; i += kWidth) {
    const Vec log = log_probability(z + i, n - i, peak, log_total);
    sum -= exp_negative(log) * log;
  }
  return sum_of(sum);
}

void weigh_probabilities(const float* z, int n, float peak, float log_total, float constant, float slope, float* y) {
  for (int i = 0; i < n; i += kWidth) {
    const Vec log = log_probability(z + i, n - i, peak, log_total);
    store(y + i, n - i, exp_negative(log) * (constant + slope * log));
  }
}

}  // namespace

extern const GradientLoops TABLE;
const GradientLoops TABLE = {multiply, swiglu, rms_norm, softmax, entropy, weigh_probabilities};

}  // namespace trueroll
