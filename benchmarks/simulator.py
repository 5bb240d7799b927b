"""Time a 256 x 256 x 256 product on the simulator, for the table in docs/performance.md.

The first run includes reading the PTX. The data is normally distributed, so that no sum is exact.
"""

import time

import ml_dtypes
import numpy as np

import gemmsmith as gs

SIZE = 256
CASES = [
    ("sim:sm_80", np.float32, "tf32"),
    ("sim:sm_80", np.float16, "strict"),
    ("sim:sm_89", ml_dtypes.float8_e4m3fn, "strict"),
    ("sim:sm_90", ml_dtypes.bfloat16, "strict"),
    ("sim:sm_80", np.float32, "strict"),
]


def seconds(plan: gs.Plan, a: np.ndarray, b: np.ndarray) -> float:
    start = time.perf_counter()
    plan(a, b)
    return time.perf_counter() - start


def main() -> None:
    print("| Device | Type | Kernel | First run, s | Later runs, s |\n|---|---|---|---|---|")
    for device, dtype, precision in CASES:
        a, b = np.random.default_rng(0).normal(size=(2, SIZE, SIZE)).astype(dtype)
        plan = gs.plan(a, b, precision=precision, device=device)
        first, *later = (seconds(plan, a, b) for _ in range(3))
        name = np.dtype(dtype).name if precision == "strict" else precision
        print(f"| {device} | {name} | {plan.kernel} | {first:.2f} | {min(later):.2f} |")


if __name__ == "__main__":
    main()
