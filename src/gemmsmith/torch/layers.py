"""What `accelerate` turns a linear layer into. Pickled models name these classes."""

from __future__ import annotations

import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn import functional

from gemmsmith import api
from gemmsmith.arrays.torch_tensors import PLAIN, is_traced, is_watched
from gemmsmith.torch import operators
from gemmsmith.torch.expansion import QuantizedWeight, Source
from gemmsmith.weights import Quantized


class _Layer(nn.Linear):
    """A layer's class follows its weight: a parameter, or a buffer of quantised bytes."""

    _parameters: dict[str, Any]
    precision = "strict"
    format = ""
    _buffer_name = ""
    """Named after the format, so that a state dict of another format does not load."""
    _source: Source | None = None
    _tied: Any = ()
    """The quantised layers that have this weight, if there are several."""

    def expect(self, format: str) -> None:
        """Let the layer take bytes of the format with this repr."""
        self.format, self._buffer_name = format, f"weight_{format.partition(':')[0]}"

    def adopt(self, source: Source) -> None:
        """Take a quantised weight, and be tied to the layers that have it."""
        if source.shape != (self.out_features, self.in_features):
            raise ValueError(f"a quantised weight of {source.shape} does not fit {self}")
        others = [x for x in source.layers if x is not self and x._has(source)]
        self._become(QuantizedLinear)
        self.expect(source.format)
        self.register_buffer(self._buffer_name, source.panels)
        # Empty, and there to follow the model's .half() and .to().
        like = source.panels.new_empty(0, dtype=source.dtype)
        self.register_buffer("_weight_dtype", like, persistent=False)
        self._source = source
        source.layers.add(self)
        if others:
            self._tied = others[0]._tied = others[0]._tied or [others[0]]
            self._tied.append(self)

    def unquantize(self, source: Source, parameter: nn.Parameter) -> bool:
        """If this is still the layer's weight, give it and those tied to it the parameter."""
        if has_source := self._has(source):
            for layer in list(self._tied or [self]):
                layer.weight = parameter
        return has_source

    def _has(self, source: Source) -> bool:
        panels = self._buffers.get(self._buffer_name)
        return panels is source.panels and self._weight_dtype.dtype == source.dtype

    def _become(self, kind: type[_Layer]) -> None:
        """Drop the weight, in whichever form it is."""
        if type(self) not in (Linear, QuantizedLinear) or "weight" in vars(self):
            raise TypeError("a pruned or parametrised layer cannot change how it is quantised")
        if self._tied:
            self._tied.remove(self)
        for name in ("weight", self._buffer_name, "_weight_dtype", *_CACHES, "_tied"):
            for store in (self._parameters, self._buffers, self.__dict__):
                store.pop(name, None)
        self.__class__ = kind

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, QuantizedWeight):
            if value.is_original:
                if (parameter := value.source.parameter) is None:
                    return self.adopt(value.source)
                value = parameter
            elif isinstance(value, nn.Parameter):  # nn.Parameter(layer.weight.data)
                floats = nn.Parameter(value.detach().clone(), value.requires_grad)
                torch.utils.swap_tensors(value, floats)
        if name == "weight" and isinstance(self, QuantizedLinear):
            if not isinstance(value, nn.Parameter | None):
                raise TypeError(f"a weight must be an nn.Parameter, not a {type(value).__name__}")
            warnings.warn(
                "a quantised weight was written or replaced, so its layer now holds floats: "
                "gemmsmith.torch.accelerate quantises it again",
                stacklevel=1,  # One place, so that a model's layers warn once between them.
            )
            self._become(Linear)
            # First again, since an optimiser's saved state goes by the parameters' order.
            self._parameters = {"weight": value, **self._parameters}
        return super().__setattr__(name, value)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """The layer takes the form in which it was saved."""
        floats, panels = (state.get(prefix + x) for x in ("weight", self._buffer_name))
        shape = [self.out_features, self.in_features]
        saved = state.pop(prefix + "weight_shape", None)  # An older state dict has none.
        saved = shape if saved is None else saved.tolist()
        if isinstance(self, QuantizedLinear) and floats is not None:
            saved = list(floats.shape)
        if saved != shape:
            *_, errors = arguments
            return errors.append(f"size mismatch for {prefix}weight: {saved} into {shape}")
        if isinstance(self, QuantizedLinear):
            if panels is None and floats is not None:
                self.weight.source.writable()
        elif self.format and floats is None and panels is not None:
            weight = self.weight
            panels = panels.to(weight.device, copy=True)
            operators.weight_of(panels, self.format, *shape)  # Another size raises.
            self.adopt(Source(panels, self.format, weight.shape, weight.dtype))
        super()._load_from_state_dict(state, prefix, *arguments)


class Linear(_Layer):
    """A linear layer with the same parameters, multiplied by gemmsmith."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.ops.gemmsmith.linear(input, self.weight, self.bias, self.precision)
        else:  # which TorchScript does not read
            return self._product(input, self.weight, self.bias)

    def _product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if _is_plain_inference(input, weight, bias):
            return api.matmul(input, weight.t(), bias=bias, precision=self.precision)
        if isinstance(weight, QuantizedWeight) and weight.is_original:
            self.weight = weight  # torch.func.functional_call put it back without telling.
            return self.forward(input)
        if _has_own_product(input, weight, bias):
            return functional.linear(input, weight, bias)
        return operators.linear(input, weight, bias, self.precision)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gemmsmith precision={self.precision}"


class QuantizedLinear(_Layer):
    """A linear layer whose weight is a buffer of quantised bytes."""

    _weight_dtype: Tensor
    _transposed: Quantized | None = None

    @property
    def weight(self) -> Any:
        if "weight" in self._parameters:  # Some loaders put it there without telling.
            return self._parameters["weight"]
        panels, dtype = self._buffers[self._buffer_name], self._weight_dtype.dtype
        shape = self.out_features, self.in_features
        if (
            torch.compiler.is_compiling()
            or is_traced()
            or type(panels) is not Tensor
            or torch._C._functorch.is_functorch_wrapped_tensor(panels)
        ):
            return operators.dequantize(panels, self.format, *shape).to(dtype)
        known = (x._source for x in (self, *self._tied) if x._source and self._has(x._source))
        self._source = source = next(known, None) or Source(panels, self.format, shape, dtype)
        source.layers.add(self)
        return source.weight()

    def forward(self, input: Tensor) -> Tensor:
        if "weight" in self._parameters:
            self.weight = self._parameters["weight"]  # type: ignore[misc]
            return self.forward(input)
        panels, n, bias = self._buffers[self._buffer_name], self.out_features, self.bias
        if _is_plain_inference(input, panels, bias):
            weight = self._transposed
            if weight is None or weight.storage.address != panels.data_ptr():
                weight = operators.weight_of(panels, self.format, n, self.in_features).T
                self._transposed = weight
            return api.matmul(input, weight, bias=bias, precision=self.precision)
        if _has_own_product(input, panels, bias):
            weight = operators.dequantize(panels, self.format, n, self.in_features)
            return functional.linear(input, weight.to(self._weight_dtype.dtype), bias)
        if isinstance(input, Tensor) and input.shape[-1] != self.in_features:
            raise ValueError(f"this layer takes {self.in_features} features, not {input.shape}")
        return operators.quantized_linear(input, panels, bias, self.format, n, self.precision)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if isinstance(param, QuantizedWeight):  # as torch.nn.utils.prune tries
            raise TypeError(
                f"a quantised weight cannot become {name}: call the layer's requires_grad_(), "
                "which gives it a float parameter"
            )
        super().register_parameter(name, param)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            self.weight.source.writable()
        return nn.Module.requires_grad_(self, requires_grad)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gemmsmith {self.format}, precision={self.precision}"

    def _save_to_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        super()._save_to_state_dict(state, prefix, *arguments)
        # Weights of many shapes have the same number of bytes.
        shape = self.out_features, self.in_features
        state[prefix + "weight_shape"] = torch.tensor(shape, device="cpu")

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        super()._apply(*arguments, **keywords)
        # Module.type() converts every buffer, and a byte is exact in any type of float.
        self._buffers[self._buffer_name] = self._buffers[self._buffer_name].to(torch.uint8)
        if not (self._source and self._has(self._source)):
            self.__dict__.update(_CACHES)  # They would keep the bytes on the device that they left.
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | _CACHES

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("a quantised layer cannot be scripted: use torch.export or torch.jit.trace")


_CACHES = {"_transposed": None, "_source": None}


def _is_plain_inference(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher, which costs as much as a decoder's product, has nothing to add."""
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._is_any_autocast_enabled()
        or is_watched()
    ):
        return False
    for x in tensors:
        if x is not None and not (type(x) in PLAIN and _is_dense(x) and (x.is_cpu or x.is_cuda)):
            return False
    return True


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested


def _has_own_product(*tensors: Any) -> bool:
    """Whether one means more than its memory says, or has none that our kernels can read."""
    for x in tensors:
        if isinstance(x, Tensor):
            if not _is_dense(x) or x.device.type not in ("cpu", "cuda", "meta"):
                return True
            if type(x) not in (*PLAIN, FakeTensor, FunctionalTensor) and _has_handler(type(x)):
                return True
    return False


def _has_handler(kind: type) -> bool:
    own = (base for base in kind.__mro__ if base not in nn.Parameter.__mro__)
    return any("__torch_function__" in vars(x) or "__torch_dispatch__" in vars(x) for x in own)
