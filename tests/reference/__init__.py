"""Each arithmetic and the sampler in plain NumPy: slow, and what the kernels are tested against."""
