"""Check, tune and time the Triton kernels on a GPU, within a time limit."""
