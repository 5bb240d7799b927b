import numpy as np
import pytest
import torch
from support.devices import on_every_device
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith as gs


def counting(*shape, dtype=torch.float32):
    return (torch.arange(np.prod(shape)) % 7 - 3).reshape(shape).to(dtype)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.int64, torch.float16),
        (torch.int32, torch.float32, torch.float32),
        (torch.uint16, torch.int8, torch.int32),
        (torch.float8_e4m3fn, torch.float8_e5m2, torch.float32),
        (torch.float8_e4m3fn, torch.bfloat16, torch.bfloat16),
    ],
)
def test_results_are_tensors_of_pytorchs_type(left, right, expected):
    a, b = counting(3, 4).abs(), counting(5, 4).T
    assert_close(gs.matmul(a.to(left), b.to(right)), (a @ b).to(expected), rtol=0, atol=0)


def test_vectors_empty_results_order_and_company():
    v, a = counting(4), counting(2, 3, 4, 4).transpose(0, 1)
    assert_close(gs.matmul(v, v), v @ v)
    assert_close(gs.matmul(a[:0], v), a[:0] @ v)
    assert_close(gs.matmul(a[..., :0], a[..., :0, :]), torch.zeros_like(a))
    assert_close(gs.matmul(a.numpy(), v, bias=v.numpy()), a @ v + v)
    assert gs.matmul(a, a).is_contiguous()
    assert gs.matmul(a[0, 0], a[0, 0], order="F").T.is_contiguous()


@on_every_device
def test_lazy_conjugates_and_negations(device):
    z = torch.complex(counting(4, 4), counting(4, 4).T + 1)
    negated = z.conj().imag
    assert negated.is_neg()
    for a, b in ((z, z.T.conj()), (z, z.T), (negated, z.real), (z.imag, z.real)):
        assert_close(gs.matmul(a, b, bias=a, device=device), a @ b + a)
    out = z.clone().conj()
    assert_close(gs.matmul(z, z, out, beta=1, device=device), z @ z + z.conj())


def test_out_is_an_operand():
    w = torch.ones(1, 2)
    assert gs.matmul(w, torch.eye(2), out=w) is w
    assert w.tolist() == [[1, 1]]


def test_autograd_notices_that_out_was_overwritten():
    x, saved = counting(2, 2).requires_grad_(), counting(2, 2)
    loss = (x * saved).sum()
    gs.matmul(torch.eye(2), torch.eye(2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_outside_autograd():
    weight = torch.nn.Parameter(counting(2, 2))
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert_close(gs.matmul(weight, weight, torch.empty(2, 2)), weight @ weight)


def freed():
    tensor = torch.ones(3, 2)[1:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.eye(2).to_sparse(), TypeError, "to_dense"),
        (lambda: torch.eye(2, device="meta"), ValueError, "on 'meta'"),
        (lambda: torch.empty(2, 2, dtype=torch.float8_e8m0fnu), TypeError, "not a type"),
        (freed, TypeError, "no dense memory"),
    ],
)
def test_tensors_with_no_plain_memory_are_refused(make, error, message):
    gs.matmul(torch.eye(2), torch.ones(3, 2)[1:])
    with pytest.raises(error, match=message):
        gs.matmul(torch.eye(2), make())


def test_an_expanded_out_is_refused():
    with pytest.raises(ValueError, match="share memory"):
        gs.matmul(torch.eye(2), torch.eye(2), torch.zeros(2).expand(2, 2))


def test_a_repeated_plan_notices_every_difference():
    z, b = torch.complex(counting(4, 4), counting(4, 4).T), counting(4, 4, dtype=torch.complex64)
    plan = gs.plan(z, b)
    shifted = torch.cat([z.new_zeros(1), z.flatten()])[1:].view(4, 4)
    for a in (z + 1, z.conj(), z.T, z[:3], shifted, b, z.clone().requires_grad_()):
        plan(z, b)
        result = plan(a, b)
        assert_close(result, a @ b)
        assert result.requires_grad == a.requires_grad
    plan(z, b)
    assert_close(plan(z, b, bias=b), z @ b + b)
    plan(z, b)
    z.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no dense memory"):
        plan(z, b)


def under_fake_mode(function, a):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return function(a)


WATCHERS = {
    "jit.trace": torch.jit.trace,
    "fx": lambda function, a: torch.fx.symbolic_trace(function),
    "make_fx": lambda function, a: make_fx(function)(a),
    "pre-dispatch": lambda function, a: make_fx(function, pre_dispatch=True)(a),
    "fake tensor": lambda function, a: function(FakeTensorMode().from_tensor(a)),
    "fake mode": under_fake_mode,
    "vmap": lambda function, a: torch.vmap(function)(a[None]),
    "jvp": lambda function, a: torch.func.jvp(function, (a,), (a,)),
    "grad": lambda function, a: torch.func.grad(lambda a: function(a).sum())(a),
    "functionalize": lambda function, a: torch.func.functionalize(function)(a),
    "a constant": lambda function, a: torch.func.functionalize(lambda _: function(a))(a),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", WATCHERS)
def test_tracers_and_transforms_are_refused(name):
    a, b, out = counting(2, 3), counting(3, 2), torch.empty(2, 2)
    plan, into, experts = gs.plan(a, b), gs.plan(a, b, out), b[None]
    for function in (
        lambda a: gs.matmul(a, b),
        lambda a: plan(a, b),
        lambda a: into(a, b, out),
        lambda a: gs.plan(a, b)(a, b),
        lambda a: gs.grouped_matmul(a, experts, [2]),
    ):
        for _ in ("unused", "used"):
            with pytest.raises(TypeError, match=r"gemmsmith\.torch\.matmul"):
                WATCHERS[name](function, a)
            assert_close(function(a), a @ b)


def test_modes_that_only_look_on():
    a = counting(2, 2)
    plan = gs.plan(a, a)
    for mode in (torch.device("meta"), FlopCounterMode(display=False)):
        with mode:
            results = gs.matmul(a, a), plan(a, a), plan(a, a)
        assert_close(results, (a @ a,) * 3)
    assert_close(torch.vmap(lambda s: s * plan(a, a))(torch.ones(1))[0], a @ a)


class Tagged(torch.Tensor):
    pass


class Shedding(torch.Tensor):
    """As torchvision's images, whose products are plain."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [Tagged, Shedding])
def test_a_subclass_chooses_the_results_type(kind):
    plain = counting(2, 2).requires_grad_()
    a, plan = plain.as_subclass(kind), gs.plan(plain, plain)
    expected = torch.matmul(a, plain)
    for multiply in (gs.matmul, plan, gs.torch.matmul) * 2:
        multiply(plain, plain)
        result = multiply(a, plain)
        assert type(result) is type(expected)
        assert torch.equal(result, expected)
        assert torch.equal(
            *(torch.autograd.grad(y.sum(), plain, None, True)[0] for y in (result, expected))
        )
    assert type(gs.matmul(a, a, subok=False)) is torch.Tensor
    with torch.no_grad(), torch.device("cpu"):
        out = torch.zeros(2, 2).as_subclass(kind)
        assert gs.matmul(a, a, out) is out and torch.equal(out, expected)


def test_an_inference_tensor_is_written_only_in_inference_mode():
    a = counting(2, 2)
    with torch.inference_mode():
        out = torch.empty(2, 2)
        plan = gs.plan(a, a, out)
        plan(a, a, out)
    for multiply in (gs.matmul, plan) * 2:
        with pytest.raises(RuntimeError, match="inference tensor"):
            multiply(a + 1, a, out)
    assert_close(out, a @ a)
