// The trainer's backward pass: the split of its matmuls and rows between threads.
#pragma once
#include "linear.h"

namespace trueroll {

// A matrix whose rows or whose columns are contiguous. Strides count floats.
struct Strided {
  const float* data;
  int rows, columns;
  size_t row_stride, column_stride;
};

// c = a . b, or with `add` c += a . b. The rows of b are contiguous.
void product(Context&, Strided a, Strided b, bool add, Rows c);
// A row of x holds its gates and then its ups.
void swiglu_gradient(Context&, Activation, Rows x, Rows d_y, Rows d_x);
void rms_norm_gradients(Context&, Rows x, const float* weight, float eps, Rows d_y, Rows d_x, float* d_weight);

}  // namespace trueroll
