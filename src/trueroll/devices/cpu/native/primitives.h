// The inner loops of arithmetic 1 and of the sampler; arithmetic 2 shares those that take no sum.
// primitives.cpp is compiled once per instruction set, and every build gives the same bits.
#pragma once
#include <cstddef>
#include <cstdint>

// Code that several instruction sets compile must leave no copy for the linker to choose from.
#define INLINE inline __attribute__((always_inline))

namespace trueroll {

constexpr int kBlock = 16;  // Inputs are laid out in blocks of this many k, padded with zeros.
constexpr int kPanel = 32;  // Outputs per weight panel.
constexpr int kLine = 64;   // Bytes per cache line.
constexpr int kMaxTileRows = 12;
constexpr int kMaxKeyDim = 1024;  // Of linear attention.

enum class Dtype { kFloat32, kBfloat16, kInt16 };
enum class Activation { kSilu, kGelu };

// A panel holds the weights of kPanel outputs, k by k. Wide: float[k][kPanel]. Narrow: uint32[k / 2][kPanel],
// each word a pair of bf16 with the odd k in its high half.
// An operand holds a matmul's input as [block][row][kBlock], in elements of `operand_bytes`.
enum class Product {
  kBf16,    // Rounded operand, narrow panel.
  kNarrow,  // fp32 operand, narrow panel.
  kWide,    // fp32 operand, wide panel.
};

// out[row][0..kPanel) = operand rows x one panel. The panel may lie in runs, one per KV page.
struct Tile {
  const char* x;    // The first row's first block.
  size_t x_stride;  // Bytes from block to block.
  int blocks;
  const char* w;  // Run i starts at w + runs[i] * run_stride.
  const int32_t* runs;
  size_t run_stride;
  int run_blocks;
  float* out;
  size_t out_stride;  // Floats from row to row.
  bool carry;         // Continue the chains in `out` instead of starting from zero.
  const char* ahead;  // Prefetched on the way, `ahead_lines` lines per block.
  int ahead_lines;
};

// Some tokens of one head of a Gated DeltaNet. Each pointer is the first token's.
struct Recurrence {
  float* state;  // [block of values][key][kBlock]
  int key_dim, value_dim, tokens;
  const float *q, *k, *v, *beta, *decay;
  size_t stride;  // Floats from token to token, in those five.
  float* y;
  size_t y_stride;
};

struct Primitives {
  int tile_rows;           // The most rows that `tile` takes.
  int bf16_operand_bytes;  // 2 where the CPU multiplies bf16 pairs itself, else 4.
  void (*tile)(Product, int rows, const Tile&);
  // y = (tile + bias) [+ y], for `rows` rows of a tile that is kPanel wide. `bias` may be null.
  void (*finish)(const float* tile, int rows, int columns, const float* bias, bool add, float* y, size_t stride);
  // 16 of activation(gate) * up for each row, `stride` bytes apart, from a tile whose rows hold 16 gates and then 16 ups.
  void (*finish_gated)(Dtype, Activation, const float* tile, int rows, const float* bias, char* operand, size_t stride);
  void (*swiglu)(Activation, const float* gate, const float* up, int n, float* y);
  void (*gate)(const float* x, const float* gates, int n, float* y);  // x * sigmoid(gates); NaN at an infinite gate.
  // x * sigmoid(x * p(x * x)). The polynomial's highest coefficient comes first.
  void (*gelu)(const float* x, const float* polynomial, int terms, int n, float* y);
  void (*add_scaled)(const float* x, float factor, int n, float* y);  // y += x * factor, with one rounding,
  void (*add_products)(const float* x, const float* factors, int n, float* y);  // and with a factor for each.
  void (*decays)(const float* a, const float* a_log, const float* dt_bias, int n, float* y);
  void (*recur)(const Recurrence&);
  void (*to_operand)(Dtype, const float* x, int n, char* operand, size_t stride);
  void (*round_bf16)(float* x, int n);
  // Writes x as column `column` of a panel. Narrow panels take values that are already bf16.
  void (*to_column)(bool narrow, const float* x, int n, char* panel, int column);
  // Writes x as row k of consecutive panels, each `stride` bytes long.
  void (*to_row)(bool narrow, const float* x, int n, char* panels, size_t stride, int k);
  void (*widen)(const uint16_t* bf16, int n, float* y);
  bool (*finite)(const float* x, int n);
  uint32_t (*checksum)(const float* x, int n);
  void (*rms_norm)(const float* x, const float* weight, int n, float eps, float* y);
  void (*rotate)(float* x, const float* cos, const float* sin, int half);
  void (*divide)(const float* x, float divisor, int n, float* y);
  // Writes exp((score - max) * scale) for [first, end), and zero for the rest of `blocks` blocks, as an
  // operand row. Returns their sum before rounding. Overwrites the scores outside [first, end).
  float (*softmax)(Dtype, float* scores, int first, int end, int blocks, float scale, char* operand, size_t stride);

  // z[i] becomes -inf unless bit i % 8, lowest first, of bits[i / 8] is set.
  void (*restrict_to)(const uint8_t* bits, int n, float* z);
  // peaks[b] = max of z[i] over i % buckets == b, for a multiple of 16 buckets. False at a NaN or +inf.
  bool (*peaks)(const float* z, int n, float* peaks, int buckets);
  int (*at_least)(const float* z, int n, float floor, int32_t* ids);
  void (*exp_below)(const float* z, int n, float peak, float* y);  // exp(z - peak)
  uint64_t (*mass)(const float* z, int n, float peak);  // Sum of floor(exp(z - peak) * 2^40); n <= kMassChunk.
};

constexpr int kMassChunk = 1024;

}  // namespace trueroll
