#include "gradients.h"

#include <cstring>

namespace trueroll {
namespace {

// A band of a, of this many rows and this depth, stays in a core's L2 cache while the panels of b pass over it.
constexpr int kBandHeight = 8 * kMaxTileRows, kDepth = 512;
constexpr int kPadding = kLine / 4;  // Keeps a copy's rows in different cache sets.

// Copies rows [first, first + depth) of b into panels, as [panel][k][kPanel].
void pack_panels(Context& context, Strided b, int first, int depth, float* panels) {
  const int whole = b.columns / kPanel, rest = b.columns % kPanel;
  context.each_row(Dtype::kFloat32, depth, b.columns / 4, [&](int k) {
    const float* from = b.data + (first + k) * b.row_stride;
    float* to = panels + k * kPanel;
    for (int panel = 0; panel < whole; ++panel, from += kPanel, to += depth * kPanel) std::memcpy(to, from, kPanel * 4);
    if (rest) std::fill(std::copy_n(from, rest, to), to + kPanel, 0.f);
  });
}

// Copies a part of a, and keeps its contiguous axis.
Strided copy_band(Strided a, int top, int rows, int first, int depth) {
  thread_local Scratch scratch;
  const bool by_rows = a.column_stride == 1;
  const int runs = by_rows ? rows : depth, length = by_rows ? depth : rows;
  const size_t stride = parts_of(length, 2 * kPadding) * 2 * kPadding + kPadding;
  float* copy = scratch.hold(runs * stride);
  const float* from = a.data + top * a.row_stride + first * a.column_stride;
  const size_t from_stride = by_rows ? a.row_stride : a.column_stride;
  for (int run = 0; run < runs; ++run) std::memcpy(copy + run * stride, from + run * from_stride, length * 4);
  return {copy, rows, depth, by_rows ? stride : 1, by_rows ? 1 : stride};
}

}  // namespace

void product(Context& context, Strided a, Strided b, bool add, Rows c) {
  require(a.columns == b.rows && c.count == a.rows && c.width == b.columns, "the matrices do not fit");
  if (a.columns == 0 && !add) std::fill(c.row(0), c.row(c.count), 0.f);
  if (a.columns == 0 || c.count == 0 || c.width == 0) return;
  require((a.row_stride == 1 || a.column_stride == 1) && b.column_stride == 1, "a matrix is not contiguous");
  const int panels = parts_of(c.width, kPanel), bands = parts_of(c.count, kBandHeight);
  // With few bands, threads share a band's panels too.
  const int panels_each = parts_of(panels, std::min(panels, parts_of(4 * context.pool.threads(), bands)));
  const int parts = parts_of(panels, panels_each);
  thread_local Scratch scratch;
  for (int first = 0, depth; first < a.columns; first += depth, add = true) {
    depth = parts_of(a.columns - first, parts_of(a.columns - first, kDepth));
    const size_t panel_floats = size_t(depth) * kPanel;
    float* packed = scratch.hold(panels * panel_floats);
    pack_panels(context, b, first, depth, packed);
    context.run(Dtype::kFloat32, bands * parts, [&](int item) {
      const int top = item / parts * kBandHeight, panel = item % parts * panels_each;
      const Strided band = copy_band(a, top, std::min(kBandHeight, c.count - top), first, depth);
      const int columns = std::min(panels_each * kPanel, c.width - panel * kPanel);
      context.gradients.multiply({band.rows, depth, columns, band.data, band.row_stride, band.column_stride,
                                  packed + panel * panel_floats, kPanel, panel_floats, c.row(top) + panel * kPanel,
                                  size_t(c.width), add});
    });
  }
}

void swiglu_gradient(Context& context, Activation activation, Rows x, Rows d_y, Rows d_x) {
  require(x.count == d_y.count && x.width == 2 * d_y.width, "a row must hold its gates and then its ups");
  require(d_x.count == x.count && d_x.width == x.width, "the output has the wrong shape");
  context.each_row(Dtype::kFloat32, x.count, x.width, [&](int row) {
    context.gradients.swiglu(activation, x.row(row), d_y.row(row), d_y.width, d_x.row(row));
  });
}

void rms_norm_gradients(Context& context, Rows x, const float* weight, float eps, Rows d_y, Rows d_x, float* d_weight) {
  for (const Rows& rows : {d_y, d_x}) require(rows.count == x.count && rows.width == x.width, "the shapes differ");
  // Each batch of rows sums its own part of d_weight, so that the threads' pace does not show in the total.
  constexpr int kRows = 64;
  const int batches = parts_of(x.count, kRows);
  std::vector<float> sums(size_t(batches) * x.width);
  context.run(Dtype::kFloat32, batches, [&](int batch) {
    for (int row = batch * kRows; row < std::min(x.count, (batch + 1) * kRows); ++row) {
      context.gradients.rms_norm(x.row(row), weight, d_y.row(row), x.width, eps, d_x.row(row),
                                 sums.data() + size_t(batch) * x.width);
    }
  });
  std::fill_n(d_weight, x.width, 0.f);
  for (int batch = 0; batch < batches; ++batch) {
    context.isa.add_scaled(sums.data() + size_t(batch) * x.width, 1, x.width, d_weight);
  }
}

}  // namespace trueroll
