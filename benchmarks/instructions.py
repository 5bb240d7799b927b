"""Count the machine instructions in `pipelined`'s main loop, beside Triton's for the same tile.

It needs no GPU, but needs `pip install triton` and the `test` extra. It prints the table in
docs/performance.md. Both kernels go through the same `ptxas`.
"""

import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import gemmsmith as gs
from gemmsmith import dtypes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
import triton
import triton.language as tl
from support.ptxas import assemble, tensor_loops
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

SIZE = 1024
TILINGS = [(256, 128, 3, 8), (128, 128, 4, 4), (128, 64, 3, 4), (64, 64, 3, 4)]
# Our type, Triton's, the result's in both, whether B has K contiguous, and the architecture.
CASES = [
    ("float32", "fp32", "float32", "fp32", False, 80),
    ("float32", "fp32", "float32", "fp32", True, 80),
    ("float16", "fp16", "float16", "fp16", False, 80),
    ("float16", "fp16", "float16", "fp16", True, 80),
    ("bfloat16", "bf16", "bfloat16", "bf16", True, 80),
    ("int8", "i8", "int32", "i32", True, 80),
]
ROUNDING = ("FSET", "IDP")


@triton.jit
def peer(a, b, c, n, k, tile_m: tl.constexpr, tile_n: tl.constexpr, depth: tl.constexpr,
         b_along_k: tl.constexpr, total: tl.constexpr):  # fmt: skip
    """Whole tiles only, so that it has no masks, as our main loop has none."""
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)[:, None]
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)[None, :]
    along = tl.arange(0, depth)
    a += rows * k + along[None, :]
    b += along[:, None] + columns * k if b_along_k else along[:, None] * n + columns
    sums = tl.zeros((tile_m, tile_n), total)
    for _ in range(0, k, depth):
        sums = tl.dot(tl.load(a), tl.load(b), sums, out_dtype=total)
        a += depth
        b += depth if b_along_k else depth * n
    tl.store(c + rows * n + columns, sums.to(c.dtype.element_ty))


def triton_ptx(case, tiling):
    name, operand, _, result, b_along_k, arch = case
    constants = {
        "tile_m": tiling[0],
        "tile_n": tiling[1],
        "depth": 128 // dtypes.of(name).itemsize,
        "b_along_k": b_along_k,
        "total": tl.int32 if name == "int8" else tl.float32,
    }
    signature = {"a": f"*{operand}", "b": f"*{operand}", "c": f"*{result}", "n": "i32", "k": "i32"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(signature))}
    source = ASTSource(peer, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = {"num_stages": tiling[2], "num_warps": tiling[3], "ptx_version": 88}
    return triton.compile(source, GPUTarget("cuda", arch, 32), options).asm["ptx"]


def our_ptx(case, tiling):
    name, _, result, _, b_along_k, arch = case
    x = np.zeros((SIZE, SIZE), dtypes.of(name).numpy)
    plan = gs.plan(
        x,
        x.T if b_along_k else x,
        out_dtype=result,
        precision="tf32",
        device=f"sim:sm_{arch}",
        kernel="pipelined/{}x{}x{}".format(*tiling),
    )
    return plan.source()


def per_mma(loop: Counter, opcodes) -> float:
    mmas = sum(count for opcode, count in loop.items() if opcode.endswith("MMA"))
    return sum(loop[opcode] for opcode in opcodes if not opcode.endswith("MMA")) / mmas


def main():
    print("| Type | B |", " | ".join(f"{m} × {n}" for m, n, *_ in TILINGS), "| Rounding |")
    print("|---" * (len(TILINGS) + 3) + "|")
    for case in CASES:
        cells, rounding = [], set()
        for tiling in TILINGS:
            ours, theirs = (
                tensor_loops(assemble(ptx(case, tiling), case[-1]))[0]
                for ptx in (our_ptx, triton_ptx)
            )
            others = per_mma(ours, set(ours) - set(ROUNDING))
            cells.append(f"{others:.2f} / {per_mma(theirs, theirs):.2f}")
            rounding.add(per_mma(ours, ROUNDING))
        apart = f"{min(rounding):g} to {max(rounding):g}" if any(rounding) else ""
        print(f"| {case[0]} | {'transposed' if case[4] else 'row-major'} |", end=" ")
        print(" | ".join(cells), f"| {apart} |", flush=True)


if __name__ == "__main__":
    main()
