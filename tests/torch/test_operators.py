import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close

import gemmsmith as gs
from gemmsmith.torch import operators

SHAPES = [
    ((3, 4), (4, 2)),
    ((4,), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((2, 1, 3, 4), (2, 4, 2)),
    ((2, 3, 0), (0, 2)),
]


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(x, dtype=dtype, generator=generator, requires_grad=True) for x in shapes]


@pytest.mark.parametrize("shapes", SHAPES)
def test_matmul_and_its_gradients(shapes):
    inputs = leaves(*shapes)
    assert_close(gs.torch.matmul(*inputs), torch.matmul(*inputs))
    assert gradcheck(gs.torch.matmul, inputs)
    assert gradgradcheck(gs.torch.matmul, inputs, fast_mode=True)


@pytest.mark.parametrize("shapes", SHAPES[:-1])
def test_matmul_in_forward_mode_and_batched(shapes):
    inputs = leaves(*shapes)
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(gs.torch.matmul, inputs, check_forward_ad=True, **checks)
    assert gradgradcheck(gs.torch.matmul, inputs, check_fwd_over_rev=True, **checks)
    for axes in ((0, None), (None, -1), (-1, 0)):
        pairs = zip(inputs, axes, strict=True)
        batches = [x if axis is None else torch.stack([x, x.sin()], axis) for x, axis in pairs]
        assert_close(*(torch.vmap(f, axes)(*batches) for f in (gs.torch.matmul, torch.matmul)))


def test_second_derivatives_through_both_operands():
    (a,) = leaves((2, 2))
    twice = [
        torch.func.jacfwd(torch.func.jacfwd(lambda a, f=f: f(a, a)))
        for f in (gs.torch.matmul, torch.matmul)
    ]
    assert_close(*(f(a) for f in twice))


def test_complex_times_real():
    assert gradcheck(gs.torch.matmul, (*leaves((2, 3), dtype=torch.complex128), *leaves((3, 2))))


@pytest.mark.parametrize("shapes", [((2, 3, 4), (2, 4), (2,)), ((4,), (2, 4))])
def test_linear_and_its_gradients(shapes):
    inputs = leaves(*shapes)
    assert_close(gs.torch.linear(*inputs), functional.linear(*inputs))
    assert gradcheck(gs.torch.linear, inputs)
    assert gradcheck(gs.torch.linear, inputs, check_forward_ad=True, fast_mode=True)


def test_opcheck():
    x, weight, bias = leaves((2, 3, 32), (4, 32), (4,), dtype=torch.float32)
    quantized = gs.quantize(weight, "q8_0")
    panels, format = quantized._data, repr(quantized._format)
    for operator, arguments in [
        (gs.torch.matmul, (x, weight.detach().T.requires_grad_())),
        (gs.torch.linear, (x, weight, bias, "tf32")),
        (operators.quantized_linear, (x, panels, bias, format, 4, "strict")),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    x, weight, bias = inputs = leaves((3, 4), (2, 4), (2,), dtype=torch.float32)
    with torch.autocast("cpu", dtype):
        ours, theirs = gs.torch.linear(*inputs), functional.linear(*inputs)
        assert gs.torch.matmul(x, weight.T).dtype == dtype
        assert gs.torch.matmul(x.double(), weight.double().T).dtype == torch.float64
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y.sum(), (x, weight, bias)) for y in (ours, theirs)))


def test_compiled_with_changing_shapes():
    def function(x, weight):
        return gs.torch.matmul(gs.torch.linear(x, weight).relu(), weight)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 5):
        x, weight = inputs = leaves((rows, 4), (2, 4))
        results = compiled(*inputs), (x @ weight.T).relu() @ weight
        assert_close(*results)
        assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in results))


def test_the_compiler_stays_out_of_plain_calls():
    graphs, plan = [], gs.plan(torch.eye(2), torch.eye(2))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    a, b = torch.rand(3, 4), torch.rand(4, 2)
    compiled = torch.compile(lambda a, b: gs.matmul(a + 1, b) + plan(a, b), backend=backend)
    assert_close(compiled(a, b), (2 * a + 1) @ b)
    assert len(graphs) == 2  # the two additions
