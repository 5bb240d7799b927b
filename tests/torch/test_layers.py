"""However code reaches an accelerated layer, it does what the plain layer did."""

import copy
import io

import pytest
import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
both_ways = pytest.mark.parametrize("format", [None, "q8_0"])
with_and_without_gradients = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])


def loss(layer):
    return lambda x: layer(x.sin()).sin().sum()


def dual(layer, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))))


def along_parameters(layer, x):
    own = {name: value for name, value in layer.named_parameters() if value.requires_grad}
    return jacfwd(lambda values: functional_call(layer, values, x))(own)


def gradients_of_each_sample(layer, x):
    own = {name: value for name, value in layer.named_parameters() if value.requires_grad}
    one = grad(lambda values, row: functional_call(layer, values, row).sin().sum())
    return vmap(one, (None, 0))(own, x)


def ensemble(layer, x):
    other = copy.deepcopy(layer)
    other.bias.data += 1
    state = torch.func.stack_module_state([layer, other])
    return vmap(lambda state: functional_call(layer, state, x))(state)


TRANSFORMS = {
    "jvp": lambda layer, x: jvp(layer, (x,), (x.cos(),)),
    "dual": dual,
    "vmap": lambda layer, x: vmap(layer, 1)(x.T),
    "vmap of vmap": lambda layer, x: vmap(vmap(layer))(x[None]),
    "grad": lambda layer, x: grad(loss(layer))(x),
    "grad of a constant": lambda layer, x: grad(lambda s: (s * layer(x)).sum())(x[0, 0]),
    "jacrev": lambda layer, x: jacrev(layer)(x),
    "hessian": lambda layer, x: hessian(loss(layer))(x[0]),
    "forward twice": lambda layer, x: jacfwd(jacfwd(loss(layer)))(x[0]),
    "reverse of forward": lambda layer, x: jacrev(jacfwd(loss(layer)))(x[0]),
    "reverse twice": lambda layer, x: jacrev(jacrev(loss(layer)))(x[0]),
    "linearize": lambda layer, x: torch.func.linearize(layer, x)[1](x.cos()),
    "functionalize": lambda layer, x: torch.func.functionalize(layer)(x),
    "vectorised": lambda layer, x: torch.autograd.functional.jacobian(layer, x, vectorize=True),
    "parameters": along_parameters,
    "samples": gradients_of_each_sample,
    "ensemble": ensemble,
}


@both_ways
@with_and_without_gradients
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(twins, x, format, mode, name):
    layer, plain = twins(format)
    with mode():
        layer(x)
        assert_close(TRANSFORMS[name](layer, x), TRANSFORMS[name](plain, x))


@both_ways
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["jvp", "dual", "grad"])
def test_compiled_transforms(twins, x, format, backend, name):
    torch.compiler.reset()
    layer, plain = (each.requires_grad_(False) for each in twins(format))
    compiled = torch.compile(TRANSFORMS[name], fullgraph=True, backend=backend)
    assert_close(compiled(layer, x), TRANSFORMS[name](plain, x))


@both_ways
def test_a_gradient_carries_its_tangent(twins, x, format):
    def product_with_hessian(layer):
        with forward_ad.dual_level():
            point = forward_ad.make_dual(x.clone().requires_grad_(), x.cos())
            gradients = torch.autograd.grad(loss(layer)(point), (point, layer.bias))
            return [forward_ad.unpack_dual(each).tangent for each in gradients]

    assert_close(*map(product_with_hessian, twins(format)))


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(twins, x, format, reentrant):
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    for layer, each in zip(twins(format), inputs, strict=True):
        checkpoint(loss(layer), each, use_reentrant=reentrant).backward()
    assert_close(inputs[0].grad, inputs[1].grad)


@both_ways
def test_a_frozen_layers_input_may_be_overwritten(twins, x, format):
    def gradient(layer):
        layer.weight.requires_grad = False
        hidden = (leaf := x.clone().requires_grad_()) * 2
        hidden[:, :4] += layer(hidden).relu_()
        return torch.autograd.grad(hidden.sum(), leaf)

    assert_close(*map(gradient, twins(format)))


def traced_and_saved(model, x):
    torch.jit.save(torch.jit.trace(model, x), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported_and_saved(model, x):
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


TRACERS = {
    "jit.trace": traced_and_saved,
    "fx": lambda model, x: fx.symbolic_trace(model),
    "export": exported_and_saved,
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "make_fx": lambda model, x: make_fx(model)(x),
    "pre-dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


class Reader(nn.Module):
    """Calls its layer, and also goes round it."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + x @ self.layer.weight.T


@both_ways
@with_and_without_gradients
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", TRACERS)
def test_tracers(twins, x, format, mode, name):
    model, plain = map(Reader, twins(format))
    with mode():
        model(x)
        assert_close(TRACERS[name](model, x)(x.cos()), plain(x.cos()))


def test_scripting(twins, x):
    layer, plain = twins(None)
    scripted = torch.jit.script(layer)
    assert "gemmsmith.linear" in scripted.code
    assert_close(scripted(x), plain(x))
    with pytest.raises(TypeError, match="cannot be scripted"):
        torch.jit.script(nn.Sequential(twins()[0]))


@both_ways
@with_and_without_gradients
def test_tensors_with_no_values(twins, x, format, mode):
    layer, plain = twins(format)
    with mode():
        with FakeTensorMode(allow_non_fake_inputs=True) as fake:
            results = [layer(x), layer(fake.from_tensor(x))]
        results.append(layer.to("meta")(x.to("meta")))
        expected = plain(x)
    for result in results:
        assert (result.shape, result.requires_grad) == (expected.shape, expected.requires_grad)


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result if function is functional.linear else result


def values_of(y):
    if y.is_nested:
        return torch.cat(y.unbind())
    return y.to_dense().as_subclass(torch.Tensor)


INPUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "nested": lambda x: torch.nested.nested_tensor([x[:1], x[1:]]),
    "jagged": lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged),
    "subclass": lambda x: x.as_subclass(Tagged),
    "overriding subclass": lambda x: x.as_subclass(Doubling),
    "parameter": nn.Parameter,
    "empty": lambda x: x[:0],
    "broadcast": lambda x: x[0, 0].expand(2, 3, 32),
}


@both_ways
@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", INPUTS)
def test_inputs(twins, x, format, mode, name):
    layer, plain = twins(format)
    with mode():
        ours, theirs = layer(INPUTS[name](x)), plain(INPUTS[name](x))
        assert (type(ours), ours.layout) == (type(theirs), theirs.layout)
        assert_close(values_of(ours), values_of(theirs))
        if theirs.requires_grad:
            pairs = (ours, layer), (theirs, plain)
            assert_close(*(torch.autograd.grad(values_of(y).sum(), each.bias) for y, each in pairs))


@both_ways
def test_hooks_stay(x, format):
    layer, seen = nn.Linear(32, 4), []
    layer.register_forward_pre_hook(lambda _, inputs: 0 * inputs[0])
    layer.register_forward_hook(lambda _, inputs, y: y + 1)
    layer.register_full_backward_hook(lambda _, given, taken: seen.append(taken[0]))
    y = gs.torch.accelerate(layer, format)(x.requires_grad_())
    y.sum().backward()
    assert_close(y, (layer.bias + 1).expand(3, 4))
    assert_close(seen, [torch.ones(3, 4)])


REWRITES = {
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrize": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "weight_norm": nn.utils.weight_norm,
}


@pytest.mark.parametrize("name", REWRITES)
def test_computed_weights(twins, x, name):
    layer, plain = twins(None)
    for each in (layer, plain):
        REWRITES[name](each)
    assert_close(layer(x), plain(x))

    layer, plain = twins()
    with pytest.raises((TypeError, ValueError, KeyError), match="weight"):
        REWRITES[name](layer)
    assert_close(layer(x), plain(x))
