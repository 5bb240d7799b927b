"""Which products `mma.sync` can compute, and in what precision."""

from __future__ import annotations

from gemmsmith.dtypes import bfloat16, bool_, e4m3, e5m2, float16, float32, int8, tf32, uint8
from gemmsmith.precision import Levels, Precision
from gemmsmith.problem import Problem, Unsupported

# For each operand type, the first architecture that multiplies it.
OPERAND_TYPES = {float16: 75, bfloat16: 80, tf32: 80, int8: 80, uint8: 80, e4m3: 89, e5m2: 89}


def precision_for(problem: Problem, arch: int) -> Precision:
    """Raises if the architecture has no instruction that honours it."""
    precision = _permitted(problem)
    lhs, rhs, total = precision.lhs.register, precision.rhs.register, precision.acc.register
    for levels in (precision.lhs, precision.rhs):
        dtype = levels.register
        if dtype is float32:
            raise Unsupported(
                "tensor cores need precision='tf32', 'tf32x3' or 'flex32' for float32"
            )
        if dtype not in OPERAND_TYPES:
            raise Unsupported(f"it has no tensor-core instruction for {dtype}")
        if (first := OPERAND_TYPES[dtype]) > arch:
            raise Unsupported(f"its {dtype} instruction needs sm_{first}, not sm_{arch}")
        if levels.stage.itemsize > 4 or levels.stage is bool_:
            raise Unsupported(f"its stages cannot hold {levels.stage}")
    if lhs is not rhs and not lhs.itemsize == rhs.itemsize == 1:
        raise Unsupported(f"tensor cores cannot multiply {lhs} by {rhs}")
    if total.itemsize != 4:
        sums = "float32" if lhs.is_float else "int32"
        raise Unsupported(f"it sums in {sums}, and this product needs {total}")
    return precision


def _permitted(problem: Problem) -> Precision:
    """Quantised weights are decoded to their 16-bit activations' type."""
    precision = problem.permitted or problem.precision
    if not problem.encoding or problem.mode in ("explicit", "tf32x3"):
        return precision
    narrow = (problem.b if problem.a.encoding else problem.a).dtype
    if narrow not in (float16, bfloat16):
        return precision
    lhs, rhs = (Levels(layout.dtype, narrow, narrow) for layout in problem.operands)
    return Precision(lhs, rhs, precision.acc)
