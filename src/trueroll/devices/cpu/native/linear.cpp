#include "linear.h"

#include <cstring>

namespace trueroll {
namespace {

// A band of input rows stays in a core's L2 cache while every panel passes over it.
constexpr size_t kBandBytes = 384 << 10;

int panels_for(int outputs, bool gated) { return parts_of(outputs, gated ? kPanel / 2 : kPanel); }

float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

size_t scalar_words(int inputs) { return (1 + parts_of(inputs, kExactBlock)) * kPanel; }  // Per panel.

// A quarter of a 4 KB page past whole ones, so that the planes fall in different cache sets.
size_t plane_words(int panels, int inputs) {
  return (size_t(panels) * parts_of(inputs, kGroup) * kPlaneGroup + 1023) / 1024 * 1024 + 256;
}

// Calls work(band, panel, next matrix, next panel), for the groups cut into bands of at most `most` rows. The last two
// name the panel that this thread takes after this one.
template <class Work>
void each_band(Context& context, const std::vector<Group>& groups, int most, const Matrix* next, const Work& work) {
  std::vector<Group> bands;
  for (const auto& [w, first, rows] : groups) {
    if (rows == 0) continue;
    const int size = parts_of(parts_of(rows, parts_of(rows, most)), kMaxTileRows) * kMaxTileRows;
    for (int top = 0; top < rows; top += size) bands.push_back({w, first + top, std::min(size, rows - top)});
  }
  const int panels = groups[0].w->panels, items = int(bands.size()) * panels, threads = context.pool.threads();
  context.run(groups[0].w->dtype, items, [&](int item) {
    const Group& band = bands[item / panels];
    const int thread = int((int64_t(item + 1) * threads + items - 1) / items);
    const bool last = next && context.pool.share(items, thread) == item + 1;
    if (last) work(band, item % panels, *next, context.pool.share(next->panels, thread - 1));
    else work(band, item % panels, *bands[(item + 1) % items / panels].w, (item + 1) % panels);
  });
}

// Both call finish(tile, first row, row count, panel, its bias) with every tile of the product.
// `y` is where `finish` will write, `columns` for each panel.
template <class Finish>
void multiply_exactly(Context& context, const Operand& x, const std::vector<Group>& groups, const Matrix* next, Rows y,
                      int columns, const Finish& finish) {
  each_band(context, groups, kBandRows, next, [&](const Group& band, int panel, const Matrix& after, int ahead) {
    alignas(kLine) float sums[kBandRows * kPanel];
    for (int row = band.first; row < band.first + band.rows; ++row) {
      for (int i = 0; i < columns; i += kLine / 4) __builtin_prefetch(y.row(row) + panel * columns + i, 1, 2);
    }
    context.exact_sums.multiply({reinterpret_cast<const InputBlock*>(x.at(band.first)), x.stride / sizeof(InputBlock),
                                 band.rows, band.w->exact_panel(panel), after.exact_panel(ahead), sums});
    finish(sums, band.first, band.rows, panel, band.w->bias(panel));
  });
}

template <class Finish>
void multiply_in_chains(Context& context, const Operand& x, const std::vector<Group>& groups, const Matrix* next,
                        const Finish& finish) {
  const Primitives& isa = context.isa;
  const int most = std::max(4 * kMaxTileRows, int(kBandBytes / (size_t(x.blocks) * x.row_bytes)));
  each_band(context, groups, most, next, [&](const Group& band, int panel, const Matrix& after, int next_panel) {
    const Matrix& w = *band.w;
    const Product product = w.dtype == Dtype::kBfloat16 ? Product::kBf16 : w.narrow ? Product::kNarrow : Product::kWide;
    const int panel_lines = int(w.panel_bytes / kLine / x.blocks);  // Per block.
    const char* ahead = after.panel(next_panel);
    const int32_t run = 0;
    alignas(kLine) float sums[kMaxTileRows * kPanel];
    // While this panel is multiplied, the tiles between them fetch the next.
    int lines_left = panel_lines;
    const int lines = parts_of(panel_lines, parts_of(band.rows, isa.tile_rows));
    each_tile(isa, band.rows, [&](int first, int count) {
      const int fetch = std::min(lines, lines_left);
      isa.tile(product, count,
               {x.at(band.first + first), x.stride, x.blocks, w.panel(panel), &run, 0, x.blocks, sums, kPanel, false,
                ahead + size_t(panel_lines - lines_left) * x.blocks * kLine, fetch});
      lines_left -= fetch;
      finish(sums, band.first + first, count, panel, w.bias(panel));
    });
  });
}

// Returns the first group's matrix, which stands for the shape of all.
const Matrix& checked(const Operand& x, const std::vector<Group>& groups, bool gated) {
  int covered = 0;
  for (const auto& [w, first, rows] : groups) {
    require(x.width == w->inputs && x.dtype == w->dtype, "the input does not fit the matrix");
    require(w->gated == gated && w->outputs == groups[0].w->outputs, "the matrix is of the wrong kind");
    require(first == covered, "the groups are out of order");
    covered += rows;
  }
  require(!groups.empty() && covered == x.rows, "the groups do not cover the input");
  return *groups[0].w;
}

}  // namespace

void Operand::shape(const Primitives& isa, Dtype dtype_, int rows_, int width_) {
  dtype = dtype_, rows = rows_, width = width_;
  if (dtype == Dtype::kInt16) {
    blocks = parts_of(width, kExactBlock), row_bytes = sizeof(InputBlock);
    stride = size_t(rows) * row_bytes;
  } else {
    blocks = parts_of(width, kBlock), row_bytes = kBlock * (dtype == Dtype::kBfloat16 ? isa.bf16_operand_bytes : 4);
    // An odd number of lines, so that a row's blocks fall in different cache sets.
    stride = ((size_t(rows) * row_bytes + kLine - 1) / kLine | 1) * kLine;
  }
  data_ = scratch_.hold<char>(stride * blocks);
}

size_t Matrix::bytes(int outputs, int inputs, Dtype dtype, bool narrow, bool gated) {
  require(outputs > 0 && inputs > 0 && outputs < 1 << 28 && inputs < 1 << 24, "a matrix's size is out of range");
  if (dtype == Dtype::kInt16) {
    const int panels = panels_for(outputs, gated);
    return (kPlanes * plane_words(panels, inputs) + panels * scalar_words(inputs)) * 4;
  }
  return size_t(panels_for(outputs, gated)) * parts_of(inputs, kBlock) * kBlock * kPanel * (narrow ? 2 : 4);
}

Matrix::Matrix(std::shared_ptr<Memory> memory, int outputs, int inputs, Dtype dtype, bool narrow, bool gated)
    : outputs(outputs), inputs(inputs), panels(panels_for(outputs, gated)), dtype(dtype), narrow(narrow),
      gated(gated), panel_bytes(bytes(1, inputs, dtype, narrow, false)), memory_(std::move(memory)),
      data_(memory_->take(bytes(outputs, inputs, dtype, narrow, gated))) {
  require(narrow || dtype == Dtype::kFloat32, "rounded weights are held narrow");
}

bool Matrix::place(Context& context, const void* rows, bool rows_bf16, int count, int first, const float* bias,
                   uint32_t* sums) {
  require(first >= 0 && count <= (gated ? 2 : 1) * outputs - first, "the rows do not fit the matrix");
  require(dtype != Dtype::kFloat32 || !narrow || rows_bf16, "narrow storage would round these weights");
  if (bias) bias_.resize(size_t(panels) * kPanel);
  const Primitives& isa = context.isa;
  std::atomic<bool> finite{true};
  context.run(dtype, parts_of(count, kPanel), [&](int item) {
    thread_local Scratch scratch;
    float* values = scratch.hold(inputs);
    for (int row = item * kPanel; row < std::min(count, (item + 1) * kPanel); ++row) {
      const size_t row_bytes = size_t(inputs) * (rows_bf16 ? 2 : 4);
      const char* from = static_cast<const char*>(rows) + row * row_bytes;
      // A row is too short a stream for the CPU to fetch ahead of its rounding.
      for (size_t i = 0; row + 1 < count && i < row_bytes; i += kLine) __builtin_prefetch(from + row_bytes + i, 0, 2);
      if (rows_bf16) isa.widen(reinterpret_cast<const uint16_t*>(from), inputs, values);
      const float* given = rows_bf16 ? values : reinterpret_cast<const float*>(from);
      const int output = (first + row) % outputs, half = (first + row) / outputs;
      const int slot = gated ? output / kBlock * kPanel + half * kBlock + output % kBlock : output;
      if (dtype == Dtype::kInt16) {
        const Panel to = exact_panel(slot / kPanel);
        context.exact_sums.round_weights(given, inputs, sums ? values : nullptr, &to, slot % kPanel);
      } else {
        if (!rows_bf16) std::memcpy(values, given, row_bytes);
        if (dtype == Dtype::kBfloat16) isa.round_bf16(values, inputs);
        isa.to_column(narrow, values, inputs, panel(slot / kPanel), slot % kPanel);
      }
      if (sums && !isa.finite(values, inputs)) finite = false;
      if (sums) sums[row] = isa.checksum(values, inputs);
      if (bias) bias_[slot] = bias[row];
    }
  });
  return finite;
}

Panel Matrix::exact_panel(int index) const {
  uint32_t* words = reinterpret_cast<uint32_t*>(data_);
  const int groups = parts_of(inputs, kGroup);
  const size_t plane = plane_words(panels, inputs);
  return {words + size_t(index) * groups * kPlaneGroup, plane, words + kPlanes * plane + index * scalar_words(inputs), groups};
}

void Matrix::get(int output, float* y) const {
  if (dtype == Dtype::kInt16) {
    const Panel from = exact_panel(output / kPanel);
    const float step = from_bits(from.steps[output % kPanel]);
    for (int k = 0; k < inputs; ++k) {
      const uint32_t word = from.row(k / kGroup * kGroupWords + k % kGroupWords)[output % kPanel];
      y[k] = int16_t(k % kGroup < kGroupWords ? word : word >> 16) * step;
    }
    return;
  }
  const uint32_t* column = reinterpret_cast<const uint32_t*>(panel(output / kPanel)) + output % kPanel;
  for (int k = 0; k < inputs; ++k) {
    const uint32_t word = column[size_t(narrow ? k / 2 : k) * kPanel];
    y[k] = from_bits(!narrow ? word : k % 2 ? word & 0xffff0000u : word << 16);
  }
}

float tree_sum(float* x, int n) {
  int half = 1;
  while (2 * half < n) half *= 2;
  for (; half > 0; n = half, half /= 2) {
    for (int i = half; i < n; ++i) x[i - half] += x[i];
  }
  return x[0];
}

void sigmoid(const Primitives& isa, const float* x, int n, float* y) {
  std::fill_n(y, n, 1.f);
  isa.gate(y, x, n, y);
}

void gate(Context& context, Dtype dtype, Rows x, Rows gates, Rows y) {
  require(gates.count == x.count && (gates.width == x.width || gates.width == 1), "the gates have the wrong shape");
  require(y.count == x.count && y.width == x.width, "the output has the wrong shape");
  context.each_row(dtype, x.count, x.width, [&](int row) {
    const bool one = gates.width == 1;
    if (one) std::fill_n(y.row(row), y.width, *gates.row(row));
    context.isa.gate(x.row(row), one ? y.row(row) : gates.row(row), x.width, y.row(row));
  });
}

void rms_norm(Context& context, Dtype dtype, Rows x, const float* weight, float eps, Rows y) {
  require(y.count == x.count && y.width == x.width, "the output has the wrong shape");
  context.each_row(dtype, x.count, x.width, [&](int row) {
    context.rms_norm(dtype, x.row(row), weight, x.width, eps, y.row(row));
  });
}

void layer_norm(Context& context, Dtype dtype, Rows x, const float* weight, const float* bias, float eps, Rows y) {
  require(y.count == x.count && y.width == x.width && x.width > 0, "the output has the wrong shape");
  require(y.data != x.data || x.count == 0, "a layer norm needs an output of its own");
  context.each_row(dtype, x.count, x.width, [&, width = x.width](int row) {
    const float* in = x.row(row);
    float* out = y.row(row);
    std::copy_n(in, width, out);
    const float mean = tree_sum(out, width) / float(width);
    for (int i = 0; i < width; ++i) out[i] = in[i] - mean;
    context.rms_norm(dtype, out, weight, width, eps, out);
    for (int i = 0; i < width; ++i) out[i] += bias[i];
  });
}

void scale_and_add(Context& context, Rows y, float scale, const void* weights, bool weights_bf16) {
  context.each_row(Dtype::kInt16, y.count, y.width, [&](int row) {  // Denormals are kept, in every arithmetic.
    auto add = [out = y.row(row), width = y.width, scale](const auto& weight) {
      for (int i = 0; i < width; ++i) out[i] = out[i] * scale + weight(i);
    };
    const size_t first = size_t(row) * y.width;
    if (!weights_bf16) return add([w = static_cast<const float*>(weights) + first](int i) { return w[i]; });
    add([w = static_cast<const uint16_t*>(weights) + first](int i) { return from_bits(uint32_t(w[i]) << 16); });
  });
}

void to_operand(Context& context, Rows x, const float* norm, float eps, Dtype dtype, Operand& y) {
  y.shape(context.isa, dtype, x.count, x.width);
  context.each_row(dtype, x.count, x.width, [&](int row) {
    thread_local Scratch scratch;
    float* values = norm ? scratch.hold(x.width) : x.row(row);
    if (norm) context.rms_norm(dtype, x.row(row), norm, x.width, eps, values);
    if (dtype != Dtype::kInt16) return context.isa.to_operand(dtype, values, x.width, y.at(row), y.stride);
    context.exact_sums.to_operand(values, x.width, reinterpret_cast<InputBlock*>(y.at(row)), y.stride / sizeof(InputBlock));
  });
}

void linear(Context& context, const Operand& x, const std::vector<Group>& groups, bool add, Rows y, const Matrix* next) {
  const Matrix& w = checked(x, groups, false);
  require(y.count == x.rows && y.width == w.outputs, "the output does not fit the matrix");
  auto finish = [&](const float* sums, int first, int count, int panel, const float* bias) {
    const int column = panel * kPanel;
    context.isa.finish(sums, count, std::min(kPanel, y.width - column), bias, add, y.row(first) + column, y.width);
  };
  if (w.dtype == Dtype::kInt16) multiply_exactly(context, x, groups, next, y, kPanel, finish);
  else multiply_in_chains(context, x, groups, next, finish);
}

void gated_linear(Context& context, const Operand& x, const std::vector<Group>& groups, Activation activation, Operand& y,
                  const Matrix* next) {
  require(&x != &y, "a gated product needs an output of its own");
  const Matrix& w = checked(x, groups, true);
  if (w.dtype == Dtype::kInt16) {  // A block's step depends on eight panels' outputs, so it waits for them all.
    thread_local Scratch scratch;
    const Rows gated{scratch.hold(size_t(x.rows) * w.panels * kBlock), x.rows, w.panels * kBlock};  // Padded with zeros.
    auto finish = [&](const float* sums, int first, int count, int panel, const float* bias) {
      char* to = reinterpret_cast<char*>(gated.row(first) + panel * kBlock);
      context.isa.finish_gated(w.dtype, activation, sums, count, bias, to, gated.width * sizeof(float));
    };
    multiply_exactly(context, x, groups, next, gated, kBlock, finish);
    to_operand(context, gated, nullptr, 0, w.dtype, y);
    y.width = w.outputs;
    return;
  }
  y.shape(context.isa, w.dtype, x.rows, w.outputs);
  multiply_in_chains(context, x, groups, next, [&](const float* sums, int first, int count, int panel, const float* bias) {
    context.isa.finish_gated(w.dtype, activation, sums, count, bias, y.at(first, panel), y.row_bytes);
  });
}

}  // namespace trueroll
