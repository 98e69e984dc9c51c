"""The single float32 operations that the kernels share. Vectors lie along axis 1."""

import triton.language as tl

from trueroll.devices.cuda.launch import device_function

BLOCK, PAGE, SEGMENT_PAGES = tl.constexpr(128), tl.constexpr(64), tl.constexpr(16)
RADIUS, LEVELS, TINY = tl.constexpr(4064.0), tl.constexpr(511.0), tl.constexpr(2.0**-40)
# Adding it leaves the nearest integer in the low bits.
SHIFTER, SHIFTER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
LOG2_E = tl.constexpr(float.fromhex("0x1.715476p0"))
LN2_HIGH, LN2_LOW = tl.constexpr(float.fromhex("0x1.62e4p-1")), tl.constexpr(float.fromhex("0x1.7f7d1cp-20"))
GELU_CUBIC, GELU_LINEAR = tl.constexpr(0.07135481627), tl.constexpr(1.595769122)


@device_function
def fma(a, b, c):
    return tl.fma(a, tl.cast(b, tl.float32), tl.cast(c, tl.float32))


@device_function
def divide(a, b):
    return tl.div_rn(tl.cast(a, tl.float32), tl.cast(b, tl.float32))


@device_function
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@device_function
def is_finite(x):
    return tl.abs(x) < float("inf")


@device_function
def finite_or_nan(x):
    """For what a sigmoid reads: it would turn an infinity into a sound value."""
    return tl.where(is_finite(x), x, float("nan"))


@device_function
def flushed(x):
    """Denormals as 0, for what the CPU computes in arithmetic 1."""
    return tl.where(tl.abs(x) < 2.0**-126, 0.0, x)


@device_function
def nearest(x, factor):
    """The integer nearest to the unrounded product, as a float."""
    return fma(x, factor, SHIFTER) - SHIFTER


@device_function
def nearest_integer(x, factor):
    return bits_of(fma(x, factor, SHIFTER)) - SHIFTER_BITS


@device_function
def largest(x, floor):
    """The largest magnitude. A float maximum drops a NaN; compared as integers, it is above all else."""
    top = tl.max(bits_of(x) & 0x7FFFFFFF, 1, keep_dims=True).to(tl.float32, bitcast=True)
    return tl.where(top < floor, floor, top)


@device_function
def length(x):
    """The Euclidean length, or NaN if a value is not finite."""
    top = largest(x, TINY)
    integers = nearest_integer(x, divide(2048.0, top))
    squares = integers * integers
    if x.shape[1] > 256:
        squares = squares.to(tl.int64)
    root = tl.sqrt_rn(tl.sum(squares, 1, keep_dims=True).to(tl.float32))
    return tl.where(is_finite(top), tl.maximum(root, 2048.0) * (top * (1 / 2048)), float("nan"))


@device_function
def to_radius(x, size):
    """(integers, step), where `size` bounds x's length. If it is NaN, so is the step; the integers are 0."""
    integers = tl.where(size == size, nearest(x, divide(RADIUS, size)), 0.0)
    return integers.to(tl.float16), size * (1 / RADIUS)


@device_function
def rms_scale(x, width, eps):
    size = length(x)
    return divide(1.0, tl.sqrt_rn(divide(size * size, width) + eps))


@device_function
def times_power_of_two(x, shifted):
    """x * 2**n, where `shifted` is n + SHIFTER."""
    return x * ((bits_of(shifted) << 23) + 0x3F800000).to(tl.float32, bitcast=True)


@device_function
def exp(x):
    """For x <= 0, and 0 below -40. A NaN stays one."""
    shifted = fma(x, LOG2_E, SHIFTER)
    whole = shifted - SHIFTER
    rest = fma(whole, -LN2_LOW, fma(whole, -LN2_HIGH, x))
    power = fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    power = fma(fma(fma(power, rest, 0.5), rest, 1.0), rest, 1.0)
    return tl.where(x < -40.0, 0.0, times_power_of_two(power, shifted))


@device_function
def exp2(x):
    """Likewise, and exact at integers."""
    shifted = x + SHIFTER
    rest = x - (shifted - SHIFTER)
    power = fma(fma(fma(rest, 0.05500893, 0.24221096), rest, 0.69328293), rest, 1.0)
    return tl.where(x < -40.0, 0.0, times_power_of_two(power, shifted))


@device_function
def times_sigmoid(x, t):
    decay = exp(-tl.abs(t))
    return divide(tl.where(t < 0, decay * x, x), decay + 1.0)


@device_function
def gated(gate, up, GELU: tl.constexpr):
    """silu(gate) * up, or gelu(gate) * up."""
    return times_sigmoid(gate, gate * fma(gate * gate, GELU_CUBIC, GELU_LINEAR) if GELU else gate) * up


@device_function
def tree_sum(x):
    """Adds the second half to the first, and again. A `tl.sum` of two terms has one value."""
    if x.shape[1] > 1:
        return tree_sum(tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1))
    else:
        return x


@device_function
def own_rows(ROWS: tl.constexpr):
    """The rows of this program, as a column."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
