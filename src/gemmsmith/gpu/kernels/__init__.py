"""The kernel families that any GPU runs, and the two kernels of a `Sum`."""
