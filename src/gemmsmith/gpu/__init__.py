"""Kernels for any maker's GPU, on operations that each back end lowers."""
