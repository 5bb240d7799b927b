"""Print the errors of each precision mode against float64, as docs/performance.md has them.

With no argument the products run on the simulator. Name other devices to use those: `cuda`.
"""

import sys

import numpy as np

import gemmsmith as gs
from gemmsmith import dtypes

SIDE, K = 64, 1024
CASES = [
    ("float32", "strict"),
    ("float32", "tf32x3"),
    ("float32", "tf32"),
    ("float32", "flex32"),
    ("float16", "strict"),
    ("bfloat16", "strict"),
    ("e4m3", "strict"),
    ("e5m2", "strict"),
]


def error(dtype, mode, device):
    """The norm of the difference over that of the product, for normally distributed operands."""
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(s).astype(dtypes.of(dtype).numpy) for s in ((SIDE, K), (K, SIDE)))
    # One order of summing, with no split of K to flatter it.
    keywords = {"precision": mode, "out_dtype": "float32", "device": device, "reproducible": True}
    exact = a.astype(np.float64) @ b.astype(np.float64)
    return np.linalg.norm(gs.matmul(a, b, **keywords) - exact) / np.linalg.norm(exact)


def main(devices):
    print("| Operands | `precision` |", " | ".join(devices), "|")
    print("|---" * (len(devices) + 2) + "|")
    for dtype, mode in CASES:
        errors = (f"{error(dtype, mode, device):.1e}" for device in devices)
        print(f'| {dtype} | `"{mode}"` |', " | ".join(errors), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["sim:sm_80", "sim:sm_89", "sim:sm_90"])
