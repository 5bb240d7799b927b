"""JAX arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from gemmsmith import dtypes, precision
from gemmsmith.arrays.dlpack import Borrowed, DLPack, borrow
from gemmsmith.arrays.view import View
from gemmsmith.dtypes import DType
from gemmsmith.problem import HOST


class Jax(DLPack):
    name = "JAX"

    def borrow(self, array: Any) -> Borrowed:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                "a JAX tracer has no memory to multiply: call gemmsmith outside jit, grad and "
                "vmap, or through jax.pure_callback"
            )
        if len(array.devices()) > 1:
            raise ValueError("a JAX array is on several devices: gather it with jax.device_put")
        return replace(borrow(array, self), writable=False)

    def allocator(self, result: View, like: Borrowed) -> Callable[[], Any]:
        if jax.dtypes.canonicalize_dtype(result.dtype.numpy) != result.dtype.numpy:
            raise TypeError(f"JAX holds no {result.dtype} result unless jax_enable_x64 is set")
        return super().allocator(result, like)

    def promote(self, left: DType, right: DType) -> DType:
        if any(x.is_float and x.bits == 8 for x in (left, right)):
            common = precision.promote(left, right).numpy
        else:
            common = jnp.promote_types(left.numpy, right.numpy)
        return dtypes.of(jax.dtypes.canonicalize_dtype(common))

    def finisher(self, result: View, like: Borrowed) -> Callable[[Any], Any] | None:
        if result.device == HOST:
            return partial(jax.device_put, device=like.array.device)
        return super().finisher(result, like)


JAX = Jax()
