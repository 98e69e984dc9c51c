"""The ops that a vision tower adds (`reference/towers.py`). Its matmuls and attention are the decoder's."""

import triton
import triton.language as tl

from trueroll.devices.cuda.kernels.rounding import divide, fma, own_rows, rms_scale, times_sigmoid, tree_sum


@triton.jit(do_not_specialize=["rows"])
def layer_norm(x, weight, bias, y, rows, eps, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr):
    row, columns = own_rows(ROWS), tl.arange(0, SPAN)[None, :]
    real = columns < WIDTH
    values = tl.load(x + row * WIDTH + columns, (row < rows) & real, 0.0)
    centered = tl.where(real, values - divide(tree_sum(values), WIDTH), 0.0)
    normed = centered * rms_scale(centered, WIDTH, eps) * tl.load(weight + columns, real, 0.0)
    tl.store(y + row * WIDTH + columns, normed + tl.load(bias + columns, real, 0.0), (row < rows) & real)


@triton.jit(do_not_specialize=["rows"])
def gelu(x, y, rows, POLYNOMIAL: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr):
    row, columns = own_rows(ROWS), tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    inside = (row < rows) & (columns < WIDTH)
    values = tl.load(x + row * WIDTH + columns, inside, 0.0)
    total = tl.full((ROWS, SPAN), POLYNOMIAL[0], tl.float32)
    for term in tl.static_range(1, len(POLYNOMIAL)):
        total = fma(values * values, total, POLYNOMIAL[term])
    tl.store(y + row * WIDTH + columns, times_sigmoid(values, values * total), inside)
