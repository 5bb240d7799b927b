"""The tensor that a quantised layer gives as its `weight`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith.torch import operators


@dataclass(eq=False)
class Source:
    """One weight's bytes, shared by the `QuantizedWeight`s that view it."""

    panels: Tensor
    format: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layers: WeakSet[Any] = field(default_factory=WeakSet)
    """Those that have had it."""
    parameter: Any = None
    floats: Any = None
    """The parameter's first memory. Views stay with it if `.data` is assigned."""

    def expanded(self) -> Tensor:
        if self.floats is not None:
            return self.floats
        return operators.dequantize(self.panels, self.format, *self.shape).to(self.dtype)

    def writable(self) -> nn.Parameter:
        """Rounding a write to the format would lose small changes, such as a fine-tuning's."""
        if self.parameter is None:
            with torch.inference_mode(False):
                floats = self.expanded()
                parameter = nn.Parameter(floats, requires_grad=False)
            if not sum(layer.unquantize(self, parameter) for layer in list(self.layers)):
                raise RuntimeError(
                    "this quantised weight is no longer its layer's: write to layer.weight, or "
                    "to a .clone()"
                )
            self.parameter, self.floats = parameter, floats
        return self.parameter


class QuantizedWeight(Tensor):
    """A quantised weight, or a view of one, as floats that are expanded only when they are read.

    The first write to any of them gives the layer a float parameter, for which they then stand.
    """

    source: Source
    is_original: bool
    """Whether it is `layer.weight` itself."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, source: Source, view: Tensor | None = None) -> Any:
        """`view` is a meta tensor that says which of the weight's elements these are."""
        like = (
            torch.empty(source.shape, dtype=source.dtype, device="meta") if view is None else view
        )
        layout = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, *layout, dtype=like.dtype, device=source.panels.device
            )
        self.source, self.is_original = source, view is None
        self._is_param = self.is_original  # It makes this an instance of nn.Parameter.
        return self

    def floats(self) -> Tensor:
        """An ordinary tensor: a copy, until the weight has been written."""
        if self.is_original and self.source.parameter is not None:
            return self.source.parameter
        return self._within(self.source.expanded())

    def _within(self, whole: Tensor) -> Tensor:
        flat = whole.view(-1) if whole.dtype == self.dtype else whole.view(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operators such as `reshape` arrive before it is known if they copy.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if (
            torch.Tag.inplace_view in operator.tags
            and operator is not torch.ops.aten.detach_.default
        ):
            raise TypeError(f"{operator} cannot reshape a quantised weight: use a .clone() of it")
        if operator.is_view and isinstance(x := args[0], cls) and x.source.parameter is None:
            whole = torch.empty(x.source.shape, dtype=x.source.dtype, device="meta")
            views = operator(x._within(whole), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls(x.source, view), views)

        declared = operator._schema.arguments
        given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
        targets = [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
        for target in tree_leaves(targets):
            if isinstance(target, cls):
                torch.autograd.graph.increment_version(target.source.writable())
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs))
        return operator(*args, **kwargs)

    # The rest of a tensor's methods do not pass through the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:
            return
        if not self.is_original:
            raise TypeError("a view of a quantised weight cannot take other data: use a .clone()")
        parameter = self.source.writable()
        parameter.data = value.floats() if isinstance(value, QuantizedWeight) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad and self.is_original:
            raise RuntimeError(
                "a quantised weight cannot be trained: call the layer's requires_grad_(), which "
                "gives it a float parameter"
            )
        return super().requires_grad_(requires_grad)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.floats().numpy(force=force)
        array.flags.writeable = self.source.parameter is not None
        return array

    def tolist(self) -> Any:
        return self.floats().tolist()

    def __format__(self, specification: str) -> str:
        return format(self.floats(), specification)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.source.format}, {self.floats()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        kind = nn.Parameter if isinstance(self, nn.Parameter) else Tensor.requires_grad_
        return kind(self.detach().clone(), self.requires_grad)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a quantised weight has no floats in memory: use a .clone() of it")

    __dlpack__ = apply_ = map_ = map2_ = share_memory_ = _refuse
