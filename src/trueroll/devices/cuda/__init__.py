"""NVIDIA GPUs, through Triton: arithmetic 2, with the CPU's bits. It needs the `cuda` extra."""
