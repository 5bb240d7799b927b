"""Random contractions, and the check of their results against NumPy's in a wider type."""

import numpy as np

import gemmsmith as gs
from gemmsmith import dtypes
from support.operands import laid_out


def random_equation(rng, operands, letters="abcdef", most=4):
    """Subscripts with any mixture of repeated, shared, summed and kept indices."""
    terms = [rng.choice(list(letters), rng.integers(most + 1)) for _ in range(operands)]
    used = sorted({letter for term in terms for letter in term})
    output = [letter for letter in rng.permutation(used) if rng.random() < 0.6]
    return f"{','.join(map(''.join, terms))}->{''.join(output)}"


def whole_numbers(rng, shape, dtype):
    """Small ones, whose sums are exact in any order."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.3)
    values = rng.integers(0 if dtype[0] == "u" else -3, 4, shape)
    if dtype.startswith("complex"):
        values = values + 1j * rng.integers(-3, 4, shape)
    return np.asarray(values).astype(dtypes.of(dtype).numpy)


def operands_of(rng, subscripts, sizes, dtype="float32", layout="row"):
    terms = subscripts.partition("->")[0].split(",")
    shapes = ([sizes[letter] for letter in term] for term in terms)
    return [laid_out(whole_numbers(rng, shape, dtype), layout) for shape in shapes]


def permuted(rng, x, lay_out):
    """The same values, with the axes in a random order in memory."""
    order = rng.permutation(x.ndim)
    return lay_out(x.transpose(order)).transpose(np.argsort(order))


def check(subscripts, *operands, **keywords):
    """Of whole numbers, so the result must be the exact one, rounded or wrapped once."""
    kinds = {x.dtype.kind for x in operands}
    wide = complex if "c" in kinds else bool if kinds == {"b"} else float
    expected = np.einsum(subscripts, *(x.astype(wide) for x in operands), optimize=True)
    found = np.asarray(gs.einsum(subscripts, *operands, **keywords))
    expected = np.asarray(expected).astype(np.int64 if found.dtype.kind in "iu" else wide)
    with np.errstate(over="ignore"):
        expected = expected.astype(found.dtype)
    described = f"{subscripts} of {[(x.shape, x.strides, x.dtype) for x in operands]}, {keywords}"
    assert found.shape == expected.shape, described
    np.testing.assert_array_equal(found.astype(complex), expected.astype(complex), described)
    return found
