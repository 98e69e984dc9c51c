// y[m, n] = sum over k of x[m, k] * w[n, k], then + bias[n], then + the residual. The order of the sum is the
// arithmetic's. Threads split m and n, never k, so a row's bits do not depend on its batch.
#pragma once
#include "context.h"

namespace trueroll {

// Rows of fp32, side by side.
struct Rows {
  float* data = nullptr;
  int count = 0, width = 0;
  float* row(int index) const { return data + size_t(index) * width; }
};

// A matmul's input, rounded as its dtype says and laid out for the tiles.
class Operand {
 public:
  void shape(const Primitives& isa, Dtype dtype, int rows, int width);
  char* at(int row, int block = 0) const { return data_ + block * stride + size_t(row) * row_bytes; }

  Dtype dtype = Dtype::kFloat32;
  int rows = 0, width = 0, blocks = 0, row_bytes = 0;
  size_t stride = 0;

 private:
  Scratch scratch_;
  char* data_ = nullptr;
};

// Weights, packed once into panels. A gated matrix holds 16 gate rows and then their 16 up rows per panel.
class Matrix {
 public:
  // `narrow` stores 16 bits. In float32 that is only for weights that are bfloat16 already.
  Matrix(std::shared_ptr<Memory> memory, int outputs, int inputs, Dtype dtype, bool narrow, bool gated);
  static size_t bytes(int outputs, int inputs, Dtype dtype, bool narrow, bool gated);

  // Packs `count` rows of fp32 or bf16 as rows `first`, ...; a gated matrix counts all its gate rows first.
  // Given `sums`, it writes a checksum per row of the values as they are held, and is false if one is not finite.
  bool place(Context&, const void* rows, bool rows_bf16, int count, int first, const float* bias, uint32_t* sums);
  void get(int output, float* y) const;

  char* panel(int index) const { return data_ + index * panel_bytes; }  // In arithmetic 1,
  Panel exact_panel(int index) const;                                    // and in arithmetic 2.
  const float* bias(int panel) const { return bias_.empty() ? nullptr : bias_.data() + panel * kPanel; }

  const int outputs, inputs, panels;
  const Dtype dtype;
  const bool narrow, gated;
  const size_t panel_bytes;

 private:
  std::shared_ptr<Memory> memory_;
  char* data_;
  std::vector<float> bias_;
};

// Calls tile(first row, row count) over `rows` rows, in the fewest tiles, evenly filled.
template <class Visit>
void each_tile(const Primitives& isa, int rows, const Visit& visit) {
  for (int first = 0, left = parts_of(rows, isa.tile_rows); left > 0; --left) {
    const int count = parts_of(rows - first, left);
    visit(first, count);
    first += count;
  }
}

// Adds the second half of x to the first, again and again, as if it were padded to a power of two. x is used up.
float tree_sum(float* x, int n);
void sigmoid(const Primitives&, const float* x, int n, float* y);  // x and y lie apart.
void gate(Context&, Dtype, Rows x, Rows gates, Rows y);  // The gates are as wide as x, or of width 1.
void rms_norm(Context&, Dtype, Rows x, const float* weight, float eps, Rows y);
// The RMS norm of x less its mean, plus the bias. The mean's sum is a `tree_sum`.
void layer_norm(Context&, Dtype, Rows x, const float* weight, const float* bias, float eps, Rows y);
// y = y * scale + weights, in two roundings. The weights are fp32 or bf16, and shaped like y.
void scale_and_add(Context&, Rows y, float scale, const void* weights, bool weights_bf16);
// `norm`, if given, is the weight of an RMS norm to apply first.
void to_operand(Context&, Rows x, const float* norm, float eps, Dtype dtype, Operand& y);

// Consecutive rows of an input that one matrix multiplies: all of them, or one expert's.
struct Group {
  const Matrix* w;
  int first, rows;
};

// The groups cover x in order, with matrices of one shape. `next`, if given, is the matrix that will be used next:
// its first panels are prefetched.
void linear(Context&, const Operand& x, const std::vector<Group>&, bool add, Rows y, const Matrix* next = nullptr);
void gated_linear(Context&, const Operand& x, const std::vector<Group>&, Activation, Operand& y,
                  const Matrix* next = nullptr);

}  // namespace trueroll
