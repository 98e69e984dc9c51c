#include "delta.h"

#include <cmath>
#include <cstring>
#include <set>

namespace trueroll {
namespace {

// x becomes a vector of length `length`.
void normalise(float* x, int n, float length) {
  float squares[kMaxKeyDim];
  for (int i = 0; i < n; ++i) squares[i] = x[i] * x[i];
  const float scale = 1.f / std::sqrt(tree_sum(squares, n) + 1e-6f);
  for (int i = 0; i < n; ++i) x[i] = x[i] * scale * length;
}

void check(const DeltaLayer& layer, const Batch& batch, const std::vector<int32_t>& slots, const States& states, Rows x,
           Rows y) {
  const DeltaShape& shape = layer.shape;
  require(layer.index >= 0 && layer.index < states.layers && shape.state_floats() == states.layer_floats,
          "the layer does not fit the states");
  require(layer.conv.size() == size_t(shape.conv_size) * shape.conv_width() && int(layer.norm.size()) == shape.value_dim &&
              int(layer.a_log.size()) == shape.value_heads && int(layer.dt_bias.size()) == shape.value_heads,
          "a weight of the layer has the wrong size");
  require(x.count == batch.tokens && x.width == shape.conv_width() + shape.output_width() + 2 * shape.value_heads,
          "the input has the wrong shape");
  require(y.count == batch.tokens && y.width == shape.output_width(), "the output has the wrong shape");
  require(slots.size() == batch.sequences.size() && std::set(slots.begin(), slots.end()).size() == slots.size(),
          "each sequence needs a slot of its own");
  for (int32_t slot : slots) require(slot >= 0 && slot < states.slots, "a slot is outside the cache");
}

}  // namespace

DeltaShape::DeltaShape(int key_heads, int value_heads, int key_dim, int value_dim, int conv_size)
    : key_heads(key_heads), value_heads(value_heads), key_dim(key_dim), value_dim(value_dim), conv_size(conv_size) {
  for (int size : {key_heads, value_heads, key_dim, value_dim, conv_size}) {
    require(size > 0 && size <= kMaxKeyDim, "a size of the linear attention is out of range");
  }
  require(value_heads % key_heads == 0, "value heads must be a multiple of key heads");
  require((key_dim & (key_dim - 1)) == 0, "the key dimension must be a power of two");
}

size_t DeltaShape::state_floats() const {
  return value_heads * head_floats() + size_t(conv_size - 1) * parts_of(conv_width(), kBlock) * kBlock;  // Whole lines.
}

States::States(int slots, int layers, size_t layer_floats)
    : slots(within(slots, 0, 1 << 20)), layers(within(layers, 0, 1 << 10)),
      layer_floats(within<size_t>(layer_floats, 0, 1 << 30)), slot_bytes(layers * layer_floats * sizeof(float)),
      memory_(slots * slot_bytes), data_(reinterpret_cast<float*>(memory_.take(slots * slot_bytes))) {}

void States::copy(int from, int to) {
  if (layers == 0) return;
  require(from >= 0 && from < slots && to >= 0 && to < slots, "a slot is outside the cache");
  std::memmove(of(to, 0), of(from, 0), slot_bytes);
}

void gated_delta(Context& context, Dtype dtype, const DeltaLayer& layer, const Batch& batch,
                 const std::vector<int32_t>& slots, States& states, Rows x, Rows y) {
  check(layer, batch, slots, states, x, y);
  const Primitives& isa = context.isa;
  const DeltaShape& shape = layer.shape;
  const int heads = shape.value_heads, width = shape.conv_width(), keys = shape.key_heads * shape.key_dim;
  const int history = shape.conv_size - 1;
  // Row `index` of the convolution's inputs that sequence s has kept.
  auto kept = [&](int s, int index) {
    return states.of(slots[s], layer.index) + heads * shape.head_floats() + size_t(index) * width;
  };
  // Its input for token t of this step. A negative t is of an earlier step.
  auto input = [&](int s, int t) { return t < 0 ? kept(s, history + t) : x.row(batch.sequences[s].row + t); };

  // All that does not depend on the matrices: a row of `ready` is q, k, v, the betas and the decays.
  thread_local Scratch scratch;
  const Rows ready{scratch.hold(size_t(x.count) * (width + 2 * heads)), x.count, width + 2 * heads};
  std::vector<int> sequence_of;
  for (size_t s = 0; s < slots.size(); ++s) sequence_of.insert(sequence_of.end(), batch.sequences[s].count, int(s));
  context.each_row(dtype, x.count, width, [&](int row) {
    const int s = sequence_of[row], t = row - batch.sequences[s].row;
    float* out = ready.row(row);
    std::fill_n(out, width, 0.f);
    for (int back = std::min(history, batch.sequences[s].start + t); back >= 0; --back) {
      isa.add_products(input(s, t - back), &layer.conv[size_t(history - back) * width], width, out);
    }
    isa.gate(out, out, width, out);
    const float query_length = float(1 / std::sqrt(double(shape.key_dim)));
    for (int i = 0; i < 2 * keys; i += shape.key_dim) normalise(out + i, shape.key_dim, i < keys ? query_length : 1);
    const float* b = x.row(row) + width + y.width;
    sigmoid(isa, b, heads, out + width);
    isa.decays(b + heads, layer.a_log.data(), layer.dt_bias.data(), heads, out + width + heads);
  });

  context.run(dtype, int(slots.size()) * heads, [&](int item) {
    const int s = item / heads, head = item % heads, values = head * shape.value_dim;
    const Sequence& sequence = batch.sequences[s];
    float* state = states.of(slots[s], layer.index) + head * shape.head_floats();
    if (sequence.start == 0) std::fill_n(state, shape.head_floats(), 0.f);
    const float* first = ready.row(sequence.row);
    const float* q = first + head / (heads / shape.key_heads) * shape.key_dim;
    isa.recur({state, shape.key_dim, shape.value_dim, sequence.count, q, q + keys, first + 2 * keys + values,
               first + width + head, first + width + heads + head, size_t(ready.width), y.row(sequence.row) + values,
               size_t(y.width)});
    for (int row = sequence.row; row < sequence.row + sequence.count; ++row) {
      float* out = y.row(row) + values;
      context.rms_norm(dtype, out, layer.norm.data(), shape.value_dim, layer.eps, out);
      isa.swiglu(Activation::kSilu, x.row(row) + width + values, out, shape.value_dim, out);
    }
    if (head > 0) return;
    for (int back = std::min(history, sequence.start + sequence.count); back > 0; --back) {
      std::copy_n(input(s, sequence.count - back), width, kept(s, history - back));
    }
  });
}

}  // namespace trueroll
