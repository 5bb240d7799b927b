"""Elementary functions of float32 and float64 values, written once for every back end.

Each reduces its argument to a short range, evaluates a polynomial there, and settles special cases
with `select`, so the same code serves a CPU's vectors and a GPU's threads.
"""
