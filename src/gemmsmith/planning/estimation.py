"""Integer sums that may pass 64 bits, as two products.

The first is in float64, and tells roughly where each sum is. The second wraps, and so gives its low
bits exactly. Its epilogue puts the two together.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.arrays import View, dense_strides
from gemmsmith.dtypes import DType, float64
from gemmsmith.epilogue import Epilogue
from gemmsmith.epilogue.unwrapping import GREATEST_ERROR, GREATEST_WEIGHT
from gemmsmith.planning.options import OUT, A, B
from gemmsmith.precision import Levels, Precision, greatest, holds
from gemmsmith.problem import HOST, Layout, Place, Problem
from gemmsmith.schedule import Choice, Executable

Run = Callable[[Sequence[int], Sequence[Any], int], Any]


def split(problem: Problem) -> tuple[Problem, Problem]:
    """The product that estimates the sums, and the one that has its result as a last input."""
    shape = (*problem.batch, problem.m, problem.n)
    order = list(range(len(shape)))
    if abs(problem.out.row_stride) < abs(problem.out.column_stride):
        order[-2:] = order[-1], order[-2]
    dense = dense_strides(shape, order, float64.itemsize)
    *batch, row, column = (x if size > 1 else 0 for x, size in zip(dense, shape, strict=True))
    sums = Layout(Place(OUT), float64, tuple(batch), row, column)

    def as_float(x: Levels) -> Levels:
        return Levels(x.memory, float64 if holds(x.register, x.memory) else x.register, float64)

    lhs, rhs = as_float(problem.precision.lhs), as_float(problem.precision.rhs)
    estimating = replace(
        problem,
        out=sums,
        inputs=(),
        epilogue=Epilogue(float64),
        precision=Precision(lhs, rhs, Levels(float64, float64, float64)),
        # Its error must be bounded element by element.
        mode="strict" if problem.mode == "fast" else problem.mode,
        reproducible=False,
    )
    epilogue = problem.epilogue.given_estimate(len(problem.inputs))
    inputs = (*problem.inputs, replace(sums, place=Place(len(problem.layouts))))
    return estimating, replace(problem, inputs=inputs, epilogue=epilogue)


class Estimated(Executable):
    """For a problem whose epilogue needs an estimate. `home` holds the arrays.

    It is no rewrite, since the host may have to read the estimates before the second product.
    """

    def __init__(
        self,
        problem: Problem,
        serve: Callable[[Problem, str | None], Executable],
        kernel: str | None,
        home: str,
    ) -> None:
        estimating, finishing = split(problem)
        self._finishing, self._estimating = serve(finishing, kernel), serve(estimating, None)
        self._place, self._must_fit = OUT + 1 + len(problem.inputs), problem.epilogue.must_fit
        count = problem.batch_count * problem.m * problem.n
        self._sums = View(0, (count,), (float64.itemsize,), float64, home)
        last = self._finishing
        super().__init__(last.problem, last.backend, Choice(last.schedule, last.passed_over))
        self.reports = last.reports

    @property
    def details(self) -> Mapping[str, str]:
        first = f"in float64 by {self._estimating.family}, since sums may pass 64 bits"
        return {**self._finishing.details, "estimate": first}

    def source(self) -> str:
        return f"{self._estimating.source()}\n{self._finishing.source()}"

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int = 0) -> Any:
        _owner, address = _workspace(self._sums, stream)
        own, shared = addresses[: self._place], addresses[self._place :]  # such as groups' sizes
        report = self._estimating.run((own[A], own[B], address, *shared), (), stream)
        if dtype := self._must_fit:
            check_fit(_on_host(self._sums._replace(address=address), stream), dtype)
        last = self._finishing.run((*own, address, *shared), scalars, stream)
        return last if report is None else report + last


def check_fit(estimates: np.ndarray, dtype: DType) -> None:
    if (largest := _largest(estimates, dtype)) + GREATEST_ERROR > dtype.bounds[1]:
        raise OverflowError(
            f"a sum is about {largest:.3g}, too large for the {dtype} that a function of "
            "integers is given: write the function with floats, or pass dtype='float64'"
        )


def depends_on_values(k: int, precision: Precision) -> bool:
    """Whether operands of these types can be too large for an estimate."""
    return not _is_near(k, greatest(precision.lhs), greatest(precision.rhs))


def checking(run: Run, problem: Problem, views: Sequence[Any]) -> Run:
    """`run`, once the operands have been found small enough, if their types do not say so."""
    if not (problem.epilogue.needs_estimate and depends_on_values(problem.k, problem.precision)):
        return run

    def check_and_run(addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> Any:
        a, b = (_on_host(views[x]._replace(address=addresses[x]), stream) for x in (A, B))
        check(problem.k, problem.precision, a, b)
        return run(addresses, scalars, stream)

    return check_and_run


def check(k: int, precision: Precision, a: np.ndarray, b: np.ndarray) -> None:
    """Refuse operands, or parts of them, whose sums of `k` products an estimate may miss."""
    left, right = _largest(a, precision.lhs.register), _largest(b, precision.rhs.register)
    if not _is_near(k, left, right):
        raise OverflowError(
            f"sums of {k} products of integers up to {left:.3g} and {right:.3g} are too large to "
            "be exact: pass dtype='float64' to multiply them as floats"
        )


def _is_near(k: int, left: int, right: int) -> bool:
    """By the error bound of a floating product."""
    return (k + 4) * k * left * right <= GREATEST_WEIGHT


def _largest(array: np.ndarray, dtype: DType) -> int:
    """A bound on the magnitudes that the elements have as `dtype`."""
    distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)].real
    low, high = float(distinct.min(initial=0)), float(distinct.max(initial=0))
    if not np.isfinite(low + high) or (low < 0 and dtype.kind == "uint"):
        return dtype.bounds[1]
    return int(max(-low, high))


def _workspace(view: View, stream: int) -> tuple[Any, int]:
    """What keeps the memory for a view alive, and its address."""
    if view.device == HOST:
        array = np.empty(view.extent[1] + 16, np.uint8)
        return array, array.ctypes.data + -array.ctypes.data % 16
    from gemmsmith.cuda.driver import memory, open_device

    buffer = memory.Buffer(open_device(view.device), view.extent[1], stream)
    return buffer, buffer.address


def _on_host(view: View, stream: int) -> np.ndarray:
    """A view's numbers, in some order. Those on a GPU are copied, once the stream is done."""
    if view.encoding:  # Panels hold a matrix's own numbers, and zeros.
        size = view.dtype.itemsize
        shape = (*view.shape[:-2], view.encoding.nbytes // size)
        view = View(view.address, shape, (*view.strides[:-2], size), view.dtype)
    if view.device == HOST:
        array = view.as_numpy()
        return array.view(array.dtype.newbyteorder()) if view.swapped else array
    from gemmsmith.cuda.driver import memory, open_device

    start, end = view.extent
    span = np.empty(end - start, np.uint8)
    memory.download(open_device(view.device), view.address + start, span, stream)
    return np.ndarray(view.shape, view.dtype.numpy, span.data, -start, view.strides)
