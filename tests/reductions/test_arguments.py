"""What the reductions refuse, and other libraries' arrays."""

import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gemmsmith as gs

A, B = np.ones((4, 3), np.float32), np.ones((3, 5), np.float32)


def learned():
    return torch.ones(4, 3, requires_grad=True)


def reduce(*arguments, **keywords):
    return gs.matmul_reduce(A, B, *arguments, **keywords)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: reduce("mean"), ValueError, "operation must be one of 'sum'"),
        (lambda: reduce(np.sum), TypeError, "operation must be one of"),
        (lambda: reduce("sum", axis=0), ValueError, "axis must be -1"),
        (lambda: reduce("sum", axis=None), TypeError, "axis must be an integer"),
        (lambda: reduce("softmax"), ValueError, "needs values"),
        (lambda: reduce("max", values=B.T), ValueError, "not with 'max'"),
        (lambda: reduce("sum", values=A, axis=-2), ValueError, "values go with axis=-1"),
        (lambda: reduce("sum", values=A), ValueError, r"shape \(4, 3\), but each row has 5"),
        (lambda: reduce("sum", values=2), TypeError, "values must be an array"),
        (lambda: reduce("sum", values=gs.pack(B.T)), TypeError, "values must be a plain array"),
        (lambda: reduce("sum", bias=np.ones(4)), ValueError, "bias has shape"),
        (lambda: reduce("sum", out=A), TypeError, "takes no out"),
        (lambda: reduce("sum", beta=1), TypeError, "takes no beta"),
        (lambda: reduce("sum", axes=[]), TypeError, "takes no axes"),
        (lambda: reduce("sum", keepdims=True), TypeError, "unexpected keyword"),
        (lambda: reduce("sum", precision=["strict"]), TypeError, "precision must be one of"),
        (lambda: reduce("sum", kernel="naive"), ValueError, "use one of packed"),
        (lambda: reduce("argmax", out_dtype="int8"), TypeError, "takes no out_dtype"),
        (lambda: reduce("sum", alpha=1j, out_dtype="f4"), TypeError, "imaginary part"),
        (lambda: reduce("logsumexp", alpha=1j), TypeError, "complex ones have no order"),
        (lambda: gs.matmul_reduce(A, B[:, :0], "max"), ValueError, "an empty axis has no max"),
        (lambda: gs.matmul_reduce(A[0], B, "max"), ValueError, "at least two axes"),
        (lambda: gs.matmul_reduce(A, A, "max"), ValueError, "mismatch in their core dimension"),
        (lambda: gs.matmul_reduce(np.ma.array(A), B, "max"), TypeError, "a is a MaskedArray"),
        (lambda: gs.matmul_reduce(learned(), B, "max"), RuntimeError, "records no gradient"),
        (lambda: gs.matmul_topk(A, B, 6), ValueError, "only 5 scores along axis -1"),
        (lambda: gs.matmul_topk(A, B, 5, axis=-2), ValueError, "only 4 scores"),
        (lambda: gs.matmul_topk(A, B, -1), ValueError, "cannot be -1"),
        (lambda: gs.matmul_topk(A, B, 2.0), TypeError, "k must be an integer"),
        (lambda: gs.matmul_topk(A, B, np.array([2])), TypeError, "k must be an integer"),
        (lambda: gs.matmul_topk(learned(), da.from_array(B), 2), TypeError, "a is a Tensor"),
        (lambda: gs.matmul_topk(A, B, 2, largest="no"), TypeError, "True or False"),
        (lambda: gs.matmul_topk(A * 1j, B, 2), TypeError, "complex ones have no order"),
        (lambda: gs.nearest(A, B.T, metric="l1"), ValueError, "metric must be one of 'l2'"),
        (lambda: gs.nearest(A, B), ValueError, "have 3 coordinates, and the points 5"),
        (lambda: gs.nearest(A, B.T, 10**30), ValueError, "only 5 points"),
        (lambda: gs.nearest(A, B.T * 1j), TypeError, "real coordinates"),
        (lambda: gs.nearest(gs.pack(A), B.T), TypeError, "queries must be a plain array"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_results_are_of_the_operands_library():
    a, b = torch.arange(12.0).reshape(4, 3), torch.arange(15.0).reshape(3, 5)
    expected = (a @ b).topk(2)
    for own, theirs in zip(gs.matmul_topk(a, b, 2), expected, strict=True):
        torch.testing.assert_close(own, theirs)
    with torch.no_grad():
        assert gs.matmul_topk(learned(), b, 2)[1].tolist() == [[4, 3]] * 4
    best, indices = gs.matmul_topk(jnp.asarray(a.numpy()), jnp.asarray(b.numpy()), 2)
    assert isinstance(best, jnp.ndarray) and indices.tolist() == expected.indices.tolist()


def test_a_function_is_read_again_on_each_call():
    for scale in (2.0, 3.0):
        assert reduce("max", epilogue=lambda s: s * scale).tolist() == [3 * scale] * 4  # noqa: B023
