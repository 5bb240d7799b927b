"""A wider reference for any product, and the error bound that docs/precision.md states.

The bound follows from the operands' types and the call's keywords. What a plan says of itself can
tighten it, and never loosen it.
"""

import ml_dtypes
import numpy as np

import gemmsmith as gs
from gemmsmith import dtypes
from gemmsmith.precision import holds

_matmul = np.matmul  # Captured now, since some tests replace numpy.matmul by ours.
MODES = {"tf32": dtypes.tf32, "tf32x3": dtypes.tf32, "flex32": dtypes.float16}
TF32X3_ERROR = 2.0**-20
FLOAT8 = (dtypes.e4m3, dtypes.e5m2)
TENSOR_CORES = ("hopper", "pipelined")


def check_product(a, b, out=None, **keywords):
    """Plan and run a product with no epilogue, check every element, and return (result, plan).

    `keywords` are matmul's, such as device, kernel, precision and dtype.
    """
    plan = gs.plan(a, b, out, **keywords)
    result = plan(a, b, out)
    if out is None:
        least = _narrowest_result(a, b, **keywords)
        assert holds(dtypes.of(result.dtype), least), f"the result's type is narrower than {least}"
    assert_product(result, a, b, **keywords)
    # A plan that declines a permission must keep its word.
    assert_product(result, a, b, **keywords | {"precision": plan.precision, "kernel": plan.kernel})
    return result, plan


def assert_product(result, a, b, precision="strict", dtype=None, **keywords):
    """Every element is that of `matmul(a, b, **keywords)`: exact for integers, else in bounds."""
    result, common = np.asarray(result), _common(a, b, precision, dtype)
    if common is dtypes.bool_ or common.is_integer:
        wide = bool if common is dtypes.bool_ else np.int64  # exact modulo 2^64
        expected = np.asarray(_matmul(a.astype(wide), b.astype(wide))).astype(result.dtype)
        np.testing.assert_array_equal(result, expected, strict=True)
    else:
        assert_within(result, reference(a, b), error_bound(a, b, precision, dtype, **keywords))


def reference(a, b):
    """`a @ b` in float64, or in long double if an operand is itself that precise."""
    wide = _wider(a, b)
    return np.asarray(_matmul(a.astype(wide), b.astype(wide)))


def error_bound(a, b, precision="strict", dtype=None, device="cpu", kernel=None, **_):
    """((K + 4) * eps + r) * (|a| @ |b|), before the store, for a call with these keywords."""
    k, common = a.shape[-1], _common(a, b, precision, dtype)
    relative, magnitudes, are_float8 = (k + 4) * epsilon(common), [], True
    for x, side in ((a, "lhs"), (b, "rhs")):
        memory = dtypes.of(x.dtype)
        types = _roundings(memory, side, precision, dtype, common)
        for narrower in {x for x in types if not holds(x, memory)}:
            is_split = precision == "tf32x3" and narrower is dtypes.tf32
            relative += TF32X3_ERROR / 2 if is_split else 0.501 * epsilon(narrower)
        # Below 2^-14, float16's rounding error stops shrinking.
        is_rounded_to_half = dtypes.float16 in types and not holds(dtypes.float16, memory)
        magnitudes.append(np.maximum(_magnitude(x), 2.0**-14 * is_rounded_to_half))
        are_float8 &= types[-1] in FLOAT8
    if are_float8 and device != "cpu" and (kernel is None or kernel.startswith(TENSOR_CORES)):
        relative += 2.0**-13 * (min(k, 128) + 4)  # They keep 13 bits while they sum a block.
    return relative * _matmul(*magnitudes)


def assert_within(result, expected, bound):
    """Each element is within `bound` of `expected`, and then rounded once to the result's type."""
    result = np.asarray(result)
    assert result.shape == expected.shape, f"shape {result.shape}, expected {expected.shape}"
    dtype = dtypes.of(result.dtype)
    info = ml_dtypes.finfo(dtype.real.numpy)
    if dtype.bits == 8:
        expected = np.clip(expected, -float(info.max), float(info.max))
    allowed = bound + epsilon(dtype) / 2 * (abs(expected) + bound) + float(info.smallest_subnormal)
    difference = result.astype(np.result_type(expected, _wider(result))) - expected
    error = np.maximum(abs(difference.real), abs(difference.imag))
    wrong = ~(error <= allowed)
    if wrong.any():
        index = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong; the first is at {index}: "
            f"{result[index]}, expected {expected[index]} within {np.asarray(allowed)[index]:.3g}"
        )


def epsilon(dtype):
    """The gap between 1 and the next number."""
    return 2.0**-10 if dtype is dtypes.tf32 else float(ml_dtypes.finfo(dtype.real.numpy).eps)


def _narrowest_result(a, b, precision="strict", dtype=None, out_dtype=None, **_):
    if isinstance(precision, gs.Precision):
        return precision.acc.memory
    if out_dtype is not None or dtype is not None:
        return dtypes.of(dtype if out_dtype is None else out_dtype)
    types = {dtypes.of(a.dtype), dtypes.of(b.dtype)}
    if not types & {dtypes.bfloat16, *FLOAT8}:
        return dtypes.of(np.result_type(a.dtype, b.dtype))
    halves = (x for x in types if x.is_float and x.bits == 16 and all(holds(x, y) for y in types))
    return next(halves, _common(a, b, precision, None))


def _common(a, b, precision, dtype):
    """A type of the sum's kind, and for floats of its width, by NumPy's promotion."""
    if isinstance(precision, gs.Precision):
        return precision.acc.register
    types = map(dtypes.of, (a.dtype, b.dtype) if dtype is None else (dtype,))
    common = np.result_type(*(np.float32 if x in dtypes.NARROW_FLOATS else x.numpy for x in types))
    return dtypes.of(common)


def _roundings(memory, side, precision, dtype, common):
    """The types that the call lets an operand pass through, in order."""
    if isinstance(precision, gs.Precision):
        levels = getattr(precision, side)
        return [levels.stage, levels.register]
    types = [memory if dtype is None else dtypes.of(dtype)]
    if precision in MODES and common is dtypes.float32 and not holds(dtypes.tf32, types[0]):
        types.append(MODES[precision])
    return types


def _wider(*arrays):
    types = [dtypes.of(x.dtype) for x in arrays]
    real = np.longdouble if any(x.real.bits == 64 for x in types) else np.float64
    return np.result_type(real, np.complex64) if any(x.is_complex for x in types) else real


def _magnitude(x):
    if np.iscomplexobj(x):
        return abs(x.real).astype(np.float64) + abs(x.imag)
    return abs(x.astype(np.float64))
