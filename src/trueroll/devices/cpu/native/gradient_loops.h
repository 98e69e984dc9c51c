// The inner loops of the trainer's backward pass, in float32. gradient_loops.cpp is compiled once per instruction set.
// Gradients are right to float32's rounding, and the same in every run. Unlike logprobs, they may differ between CPUs.
#pragma once
#include "primitives.h"

namespace trueroll {

// c = a . b, or c += a . b. All strides count floats.
struct BlockProduct {
  int rows, depth, columns;
  const float* a;
  size_t a_row, a_step;  // From row to row, and from k to k. One of the two is 1.
  const float* b;        // It can be read to the end of its last panel.
  size_t b_step, b_panel;
  float* c;
  size_t c_row;
  bool add;
};

// The scores of some queries, and the gradient of their softmax weights, each as [key][query].
struct ScoreColumns {
  float *scores, *gradients;
  int keys, queries;  // The queries are a multiple of kBlock.
  size_t stride;
  const int32_t *first, *end;  // A query sees the keys in [first, end), which is never empty.
  float scale;
};

struct GradientLoops {
  void (*multiply)(const BlockProduct&);
  // x holds n gates and then n ups, and so does d_x.
  void (*swiglu)(Activation, const float* x, const float* d_y, int n, float* d_x);
  // Writes d_x, and adds to d_weight.
  void (*rms_norm)(const float* x, const float* weight, const float* d_y, int n, float eps, float* d_x, float* d_weight);
  // The scores become their softmax weights, and the weights' gradients become the scores'.
  void (*softmax)(const ScoreColumns&);
  // The entropy of softmax(z). `log_total` is the logarithm of the sum of exp(z - peak).
  float (*entropy)(const float* z, int n, float peak, float log_total);
  // y = p * (constant + slope * log p), where p = softmax(z).
  void (*weigh_probabilities)(const float* z, int n, float peak, float log_total, float constant, float slope, float* y);
};

}  // namespace trueroll
