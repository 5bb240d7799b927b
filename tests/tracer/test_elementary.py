"""The elementary functions against mpmath: errors in ulps, and special values."""

import mpmath as mp
import numpy as np
import pytest
from support.elementwise import elementwise, machines

import gemmsmith as gs
from gemmsmith.epilogue.operations import OPERATIONS
from gemmsmith.tracer.elementary import activations, exponential, logarithm, trigonometric


def on_each_machine(test):
    test = pytest.mark.parametrize("dtype", [np.float32, np.float64])(test)
    return pytest.mark.parametrize("machine", machines(), ids=lambda machine: machine.name)(test)


SAMPLES = 100


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def erfc(x):
    return mp.erfc(max(-50, min(x, 50)))


# The exact function, and the most ulps allowed.
EXACT = {
    "exp": (mp.exp, 2),
    "exp2": (lambda x: 2**x, 2),
    "expm1": (mp.expm1, 2),
    "log": (mp.log, 2),
    "log2": (lambda x: mp.log(x, 2), 2),
    "log10": (mp.log10, 3),
    "log1p": (mp.log1p, 2),
    "sin": (mp.sin, 3),
    "cos": (mp.cos, 3),
    "tan": (mp.tan, 5),
    "arcsin": (mp.asin, 4),
    "arccos": (mp.acos, 4),
    "arctan": (mp.atan, 2),
    "sinh": (mp.sinh, 3),
    "cosh": (mp.cosh, 2),
    "tanh": (mp.tanh, 3),
    "arcsinh": (mp.asinh, 3),
    "arccosh": (mp.acosh, 3),
    "arctanh": (mp.atanh, 3),
    "erf": (mp.erf, 2),
    "erfc": (erfc, 8),
    "sigmoid": (sigmoid, 3),
    "softplus": (lambda x: max(x, 0) + mp.log1p(mp.exp(-abs(x))), 3),
    "silu": (lambda x: x * sigmoid(x), 4),
    "gelu": (lambda x: x * erfc(-x / mp.sqrt(2)) / 2, 10),
    "gelu_tanh": (lambda x: x * sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)), 4),
}


def arguments(dtype, seed=0):
    """Numbers of every size, with many near 1 and where results overflow or underflow."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    edge = np.log(info.max)
    sizes = [
        *(rng.uniform(0, limit, SAMPLES) for limit in (1, 4, 1.6 * edge**0.5, 1.2 * edge)),
        2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, SAMPLES),
        2.0 ** rng.uniform(-30, 40, SAMPLES),
        1 + rng.choice([-1, 1], SAMPLES) * 2.0 ** rng.uniform(-info.nmant, 0, SAMPLES),
        np.pi / 2 * np.floor(2.0 ** rng.uniform(0, 40, SAMPLES)),
    ]
    x = np.concatenate(sizes)
    return (x * rng.choice([-1, 1], len(x))).astype(dtype)


def ulps(results, exact, *operands):
    """Each result's error. Where the exact value is not real the result must be NaN."""
    info, errors = np.finfo(results.dtype), []
    with mp.workprec(150):
        for result, *xs in zip(results.tolist(), *(x.tolist() for x in operands), strict=True):
            wanted = exact(*map(mp.mpf, xs))
            if isinstance(wanted, mp.mpc):
                errors.append(0 if np.isnan(result) else np.inf)
            elif abs(wanted) > float(info.max):
                errors.append(0 if result == mp.sign(wanted) * np.inf else np.inf)
            else:
                binade = max(mp.frexp(wanted)[1] - 1, info.minexp) if wanted else info.minexp
                errors.append(float(mp.ldexp(abs(result - wanted), info.nmant - binade)))
    return np.array(errors)


def cubics_rounding(x):
    """In the tail of gelu_tanh it is magnified by the cubic's size."""
    size = np.clip(-x, 0, 30).astype(float)
    return 3 * size * (1.6 + 0.072 * size**2)


def assert_within(errors, bound, *operands):
    worst = np.argmax(np.nan_to_num(errors / bound, nan=np.inf))
    assert np.all(errors <= bound), f"{errors[worst]:.2f} ulp at {[x[worst] for x in operands]}"


@pytest.mark.parametrize("name", EXACT)
@on_each_machine
def test_accuracy_and_special_values(name, dtype, machine):
    exact, bound = EXACT[name]
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan], dtype)
    x = arguments(dtype)
    if name in ("sin", "cos", "tan"):
        x = x[abs(x) < 2.0**100] if dtype is np.float64 else x
    bound += cubics_rounding(x) if name == "gelu_tanh" else 0
    if name in ("erfc", "gelu") and not machine.has_fma:  # The rounding of x² is magnified too.
        bound += np.clip(x, -40, 40).astype(float) ** 2

    results = elementwise(OPERATIONS[name].real, np.append(special, x), machine=machine)

    assert_within(ulps(results[5:], exact, x), bound, x)
    wanted = getattr(gs.math, name)(special)
    np.testing.assert_allclose(results[:5], wanted, rtol=2 * np.finfo(dtype).eps)
    if name not in ("gelu", "gelu_tanh", "silu", "arccosh"):
        assert list(np.signbit(results[:2])) == list(np.signbit(wanted[:2]))


@on_each_machine
def test_power(dtype, machine):
    rng, x = np.random.default_rng(1), abs(arguments(dtype))
    x = x[(x > 0) & (x != 1)]
    edge = np.log(np.finfo(dtype).max)
    y = (rng.uniform(-1.1 * edge, 1.1 * edge, len(x)) / np.log(x.astype(float))).astype(dtype)
    results = elementwise(logarithm.power, x, y, machine=machine)
    assert_within(ulps(results, mp.power, x, y), 3, x, y)


@pytest.mark.parametrize(("name", "exact"), [("arctan2", mp.atan2), ("hypot", mp.hypot)])
@on_each_machine
def test_functions_of_two_arguments(name, exact, dtype, machine):
    x, y = arguments(dtype, 2), arguments(dtype, 3)
    results = elementwise(OPERATIONS[name].real, x, y, machine=machine)
    assert_within(ulps(results, exact, x, y), 3, x, y)


@pytest.mark.parametrize("name", ["power", "arctan2", "hypot", "copysign", "fmod"])
@on_each_machine
def test_special_pairs_are_as_in_numpy(name, dtype, machine):
    sizes = np.array([0, 0.5, 1, 2, 3, 2.5, 2**30, np.inf, np.nan], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.append(sizes, -sizes)] * 2))
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(x, y)
    results = elementwise(OPERATIONS[name].real, x, y, machine=machine)
    np.testing.assert_allclose(results, wanted, rtol=3 * np.finfo(dtype).eps)
    assert np.all((np.signbit(results) == np.signbit(wanted)) | np.isnan(wanted))


@on_each_machine
def test_remainders_are_exact_to_the_ends_of_the_range(dtype, machine):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    exponents = rng.integers(info.minexp - info.nmant, info.maxexp, 4096)
    greater = np.minimum(exponents + rng.integers(0, 2.8 * info.nmant, 4096), info.maxexp - 1)
    x, y = (np.ldexp(rng.uniform(1, 1.99, 4096).astype(dtype), n) for n in (greater, exponents))
    x[::3], x[greater == info.maxexp - 1] = -x[::3], info.max
    x[0], y[0] = 0.5, 0.1  # The quotient rounds up to a whole number.
    results = elementwise(OPERATIONS["fmod"].real, x, y, machine=machine)
    np.testing.assert_array_equal(results, np.fmod(x, y))


@on_each_machine
def test_powers_of_two_are_exact(dtype, machine):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(dtype(1), n)
    assert np.array_equal(elementwise(exponential.exp2, n.astype(dtype), machine=machine), powers)
    assert np.array_equal(elementwise(logarithm.log2, powers, machine=machine), n)


@on_each_machine
def test_scalars_give_the_bits_of_vectors(dtype, machine):
    def several(x):
        return [activations.gelu(x), trigonometric.sin(x), logarithm.log(abs(x))]

    x = arguments(dtype)
    scalars = elementwise(several, x, lanes=1, machine=machine)
    np.testing.assert_array_equal(scalars, elementwise(several, x, machine=machine))


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "sim:sm_80") for name in ("exp", "exp2", "log", "tanh", "erf", "erfc")),
        *((name, "sim:sm_80") for name in ("sigmoid", "silu", "gelu", "gelu_tanh", "sin")),
        ("gelu", "sim:sm_75"),
    ],
)
def test_float32_with_a_gpus_shortcuts(name, device):
    exact, bound = EXACT[name]
    function, special = getattr(gs.math, name), np.float32([0, np.inf, -np.inf, np.nan])
    x = arguments(np.float32)
    column, one = np.append(special, x)[:, None], np.ones((1, 1), np.float32)

    results = gs.matmul(column, one, epilogue=function, device=device, kernel="naive").ravel()

    errors = ulps(results[4:], exact, x)
    if name in ("erfc", "sigmoid", "silu", "gelu", "gelu_tanh"):  # Their tails end at 1e-36.
        errors[(results[4:] == 0) & (abs(function(x.astype(float))) < 1.1e-36)] = 0
    assert_within(errors, bound + 3 + (cubics_rounding(x) if name == "gelu_tanh" else 0), x)
    np.testing.assert_array_equal(results[:4], function(special))
