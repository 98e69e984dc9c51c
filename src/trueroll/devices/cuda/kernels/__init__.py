"""Arithmetic 2 (`reference/`) and the sampler, in Triton. A tile's size changes the speed and never the bits.

On a GPU, `/`, `tl.sqrt` and `tl.exp` are approximate and a float `tl.sum` has the layout's order, while the
interpreter gets all four right. So none is used on float32, but for sums of two terms, and tests/cuda reads
the PTX. Triton also folds `tl.dot(a, b) + c` into the tensor core's accumulator, which is not exact: sums are
joined with `fma`.

Arguments that change from step to step are named in `do_not_specialize`, or each would compile a new kernel.
Offsets that grow with the model, the batch or the cache are int64.
"""
