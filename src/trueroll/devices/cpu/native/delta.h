// Gated DeltaNet, as reference/delta.py defines it: the recurrence, token by token, so that chunks never show in the
// bits. Threads split sequences and heads, and lanes split the value dimension; neither splits a sum.
#pragma once
#include "batch.h"
#include "linear.h"

namespace trueroll {

struct DeltaShape {
  DeltaShape(int key_heads, int value_heads, int key_dim, int value_dim, int conv_size);

  int output_width() const { return value_heads * value_dim; }
  int conv_width() const { return 2 * key_heads * key_dim + output_width(); }
  // A layer's state is a matrix for each value head, as [block of values][key][kBlock], and then the convolution's
  // last inputs, oldest first.
  size_t head_floats() const { return size_t(parts_of(value_dim, kBlock)) * key_dim * kBlock; }
  size_t state_floats() const;

  int key_heads, value_heads, key_dim, value_dim, conv_size;
};

struct DeltaLayer {
  int index;  // Its place in a slot.
  DeltaShape shape;
  std::vector<float> conv;  // [tap][conv_width]
  std::vector<float> a_log, dt_bias, norm;
  float eps;
};

// Slots, each with every layer's state for one sequence. A slot costs memory only once it is written.
class States {
 public:
  States(int slots, int layers, size_t layer_floats);
  void copy(int from, int to);
  float* of(int slot, int layer) const { return data_ + (size_t(slot) * layers + layer) * layer_floats; }

  const int slots, layers;
  const size_t layer_floats, slot_bytes;

 private:
  Memory memory_;
  float* data_;
};

// A row of x is q, k, v, z, b and a. Each sequence goes on from its slot, or at position 0 from zeros, and leaves its
// new state there.
void gated_delta(Context&, Dtype, const DeltaLayer&, const Batch&, const std::vector<int32_t>& slots, States&, Rows x,
                 Rows y);

}  // namespace trueroll
