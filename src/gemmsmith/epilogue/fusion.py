"""From `matmul`'s keywords to an `Epilogue` and its run-time arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from gemmsmith.dtypes import DType, bool_, float32, float64, int64
from gemmsmith.epilogue.program import Epilogue, Step
from gemmsmith.epilogue.promotion import COMPLEX, FLOAT, INTEGER, Term, Typed, Weak, Writer, rank
from gemmsmith.epilogue.recording import Tape, number_rank, record
from gemmsmith.epilogue.unwrapping import GREATEST_WEIGHT
from gemmsmith.tracer import TraceError

NAMES = ("relu", "gelu", "gelu_tanh", "silu")
_TAPES: dict[str | None, Tape] = {name: ((name, 0), ("return", 1)) for name in NAMES}
_TAPES[None] = (("return", 0),)
_ALPHA, _BETA, _BIAS, _FIRST_RECORDED = range(4)
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103

Form = DType | int | None
"""An array's type, a number's rank, or None for a term that is left out."""


class Fusion(NamedTuple):
    epilogue: Epilogue
    default_result: DType
    """The result's type if neither `out` nor `out_dtype` is given: what `casting` casts from."""
    inputs: tuple[str | int, ...]
    """The epilogue's arrays in order: "alpha", "out", "bias", or a position in `extras`."""
    scalars: tuple[Any, ...]
    """Python numbers, one for each of `epilogue.scalar_dtypes` and within its range."""
    sources: tuple[int, ...]
    """Which number each came from: alpha, beta, bias, and then those that the function used."""


def is_number(x: Any) -> bool:
    """Whether `x` is a Python or NumPy scalar. An array with no axes is not."""
    return number_rank(x) is not None


def fuse(
    accumulator: DType,
    natural: DType,
    *,
    out: DType | None = None,
    out_dtype: DType | None = None,
    alpha: Any = 1,
    beta: Any = 0,
    bias: Any = None,
    epilogue: str | Callable[..., Any] | None = None,
    extras: Sequence[Any] = (),
    reach: int | None = None,
) -> Fusion:
    """Describe `epilogue(alpha * total + beta * out + bias, *extras)`, and its rounding.

    `natural` is the type of the bare product, and `out` that of the caller's array, if any.
    `alpha`, `bias` and each extra are numbers, or the DTypes of arrays. `beta` is a number.
    The stored type is `out_dtype` (which saturates), else `out`, else the default result.
    `reach` is the greatest magnitude of an integer sum that is to be exact, and so not to wrap.

    Calls that differ only in their numbers get the same `Epilogue` object, except that a `beta` of
    zero and an `alpha` of the integer 1 are left out. The caller's function is run each time.
    """
    numbers = [alpha, beta, bias]
    if callable(epilogue):
        tape, recorded = record(epilogue, extras)
        numbers += recorded
    else:
        tape = _named(epilogue, extras)
    if (beta_rank := number_rank(beta)) is None:
        raise TypeError(f"beta must be a number, not {type(beta).__name__}")
    reads_out = bool(beta)
    if reads_out and out is None:
        raise ValueError(f"beta={beta!r} scales what `out` holds, so `out` must be given")
    request = _Request(
        accumulator,
        natural,
        out,
        out_dtype,
        None if type(alpha) is int and alpha == 1 else _form(alpha, "alpha"),
        beta_rank,
        reads_out,
        None if bias is None else _form(bias, "bias"),
        tuple([_form(extra, "an extra") for extra in extras]) if extras else (),
        tape,
        reach,
        () if reach is None else tuple(map(_greatest, numbers[:_FIRST_RECORDED])),
    )
    recipe = _recipe(request)
    scalars = tuple([convert(numbers[position]) for position, convert in recipe.scalars])
    sources = tuple([position for position, _ in recipe.scalars])
    return Fusion(recipe.epilogue, recipe.default_result, recipe.inputs, scalars, sources)


def _named(epilogue: Any, extras: Sequence[Any]) -> Tape:
    if not (epilogue is None or isinstance(epilogue, str)):
        raise TypeError(f"epilogue must be a name or a function, not {type(epilogue).__name__}")
    if epilogue not in _TAPES:
        known = ", ".join(map(repr, NAMES))
        raise ValueError(f"unknown epilogue {epilogue!r}; use one of {known}, or a function")
    if extras:
        raise TypeError("extras go to an epilogue function, as in `epilogue=lambda v, g: v * g`")
    return _TAPES[epilogue]


def _form(x: Any, name: str) -> DType | int:
    form = x if type(x) is DType else number_rank(x)
    if form is None:
        raise TypeError(f"{name} must be a number or an array, not {type(x).__name__}")
    return form


def _greatest(x: Any) -> int:
    """A bound on an integer term, which is the same for all numbers of 32 bits."""
    if type(x) is DType:
        return max(map(abs, x.bounds))
    return 1 << max(31, int(x).bit_length()) if number_rank(x) == INTEGER else 1


class _Request(NamedTuple):
    """Everything about a call that shapes its epilogue."""

    accumulator: DType
    natural: DType
    out: DType | None
    out_dtype: DType | None
    alpha: Form
    beta: int
    reads_out: bool
    bias: Form
    extras: tuple[Form, ...]
    tape: Tape
    reach: int | None
    greatest: tuple[int, ...]
    """Of alpha, beta and bias, if there is a reach."""

    @property
    def may_pass_accumulator(self) -> bool:
        return self.reach is not None and self.reach > self.accumulator.bounds[1]

    @property
    def forms(self) -> list[DType | int]:
        out = self.out if self.reads_out else None
        forms = (self.alpha, self.beta, out, self.bias, *self.extras)
        return [form for form in forms if form is not None]


@dataclass(frozen=True, slots=True)
class _Recipe:
    epilogue: Epilogue
    default_result: DType
    inputs: tuple[str | int, ...]
    scalars: tuple[tuple[int, Callable[[Any], Any]], ...]


@lru_cache(maxsize=1024)
def _recipe(request: _Request) -> _Recipe:
    ranks = [form if isinstance(form, int) else rank(form) for form in request.forms]
    if rank(request.accumulator) >= FLOAT or max(ranks) >= FLOAT:
        return _write(request, floating=True)
    exact = _write(request, floating=False)
    if rank(exact.default_result) < FLOAT:
        return exact
    # The function is floating, so it is given a float, unless it first works on the sum's bits.
    try:
        return _write(request, floating=True)
    except TraceError:
        return exact


def _write(request: _Request, floating: bool) -> _Recipe:
    accumulator, natural = request.accumulator, request.natural
    deciding = [accumulator] if rank(accumulator) >= FLOAT else request.forms
    is_double = any(isinstance(form, DType) and form.real is float64 for form in deciding)
    writer = Writer(float64 if is_double else float32)
    inputs: list[str | int] = []

    def term(form: Form, name: str, position: int) -> Term | None:
        if form is None:
            return None
        if isinstance(form, int):
            return Weak(position, form)
        inputs.append(name)
        return writer.input(form)

    alpha = term(request.alpha, "alpha", _ALPHA)
    previous = term(request.out if request.reads_out else None, "out", _BETA)
    bias = term(request.bias, "bias", _BIAS)

    def with_terms(value: Typed) -> Typed:
        if alpha is not None:
            value = writer.apply("multiply", alpha, value)
        if previous is not None:
            value = writer.apply("multiply_add", Weak(_BETA, request.beta), previous, value)
        return value if bias is None else writer.apply("add", value, bias)

    value = Typed(0, accumulator)
    if floating:
        if request.may_pass_accumulator:
            value = _whole_sum(writer, writer.working)
        value = with_terms(writer.cast(value, writer.default(max(FLOAT, rank(accumulator)))))
    elif request.reach is None:
        value = with_terms(value)
    else:
        terms = [x for x in (alpha, previous, bias) if x is not None]
        has_terms = any(INTEGER in (rank(x), rank(accumulator)) for x in terms)
        value = _exact_integer(writer, request, with_terms, has_terms)

    arguments: list[Term] = [value]
    for position, form in enumerate(request.extras):
        if isinstance(form, DType):
            inputs.append(position)
            arguments.append(writer.input(form))
    result = _replay(writer, request.tape, arguments)

    highest = max(rank(result), FLOAT if floating else 0)
    if not floating and rank(value) == FLOAT:  # It is an integer, already rounded for storing.
        highest = INTEGER
    default = natural if highest <= rank(natural) else writer.default(highest)
    stored = _store(writer, result, default, request)
    if stored.position != len(writer.steps):
        writer.add(Step("cast", stored.dtype, (stored.position,)))
    scalars = tuple((position, _converter(dtype)) for position, dtype in writer.numbers)
    return _Recipe(Epilogue(accumulator, tuple(writer.steps)), default, tuple(inputs), scalars)


def _whole_sum(writer: Writer, dtype: DType) -> Typed:
    """A sum that may have wrapped in 64 bits, as a float."""
    return writer.unwrap(Typed(0, int64), writer.add(Step("estimate", float64)), dtype)


def _exact_integer(
    writer: Writer, request: _Request, with_terms: Callable[[Typed], Typed], has_terms: bool
) -> Typed:
    """`alpha * total + beta * out + bias` in integers, as the function or the store needs it."""
    total, stored = Typed(0, request.accumulator), request.out_dtype
    wide = total.dtype if total.dtype.bits == 64 else int64
    if stored is None or request.extras or request.tape not in (_TAPES[None], _TAPES["relu"]):
        # Saturating first would change what a function computes, so its sum has to fit.
        if request.may_pass_accumulator:
            estimate = writer.add(Step("estimate", float64))
            total = writer.add(Step("fitting", wide, (0, estimate.position)))
        return with_terms(writer.cast(total, wide) if has_terms or rank(total) else total)

    wrapped = with_terms(writer.cast(total, wide) if has_terms else total)
    alpha, beta, bias = request.greatest
    previous = beta * _greatest(stored) if request.reads_out else 0
    reach = (request.reach or 0) * (1 if request.alpha is None else alpha) + previous + bias
    if not request.may_pass_accumulator and (reach <= int64.bounds[1] or wrapped == total):
        return wrapped
    if previous > GREATEST_WEIGHT:  # It may cancel the rest, and leave only the estimate's error.
        raise OverflowError("beta is too large for an exact result in 64-bit integers: use a float")
    near = _whole_sum(writer, float64) if request.may_pass_accumulator else total
    near = with_terms(writer.cast(near, float64))
    if rank(stored) >= FLOAT:
        return writer.unwrap(wrapped, near, float32 if stored.real is float32 else float64)
    return writer.unwrap(wrapped, near, stored if stored.is_integer else int64)


def _replay(writer: Writer, tape: Tape, terms: list[Term]) -> Term:
    next_number = _FIRST_RECORDED
    for name, *operands in tape[:-1]:
        if name == "number":
            terms.append(Weak(next_number, operands[0]))
            next_number += 1
        elif name == "astype":
            terms.append(writer.astype(terms[operands[0]], operands[1]))
        elif name == "fixed_power":
            terms.append(writer.fixed_power(terms[operands[0]], operands[1]))
        else:
            terms.append(writer.apply(name, *(terms[operand] for operand in operands)))
    return terms[tape[-1][1]]


def _store(writer: Writer, result: Term, default: DType, request: _Request) -> Typed:
    if (stored := request.out_dtype) is not None:
        if rank(result) == COMPLEX and not stored.is_complex:
            raise TypeError(
                f"out_dtype={stored} would drop the imaginary part; use a complex type, or an "
                "epilogue such as `lambda v: v.real`"
            )
        return writer.cast(result, stored, saturate=True)
    if rank(default) < FLOAT:  # As in NumPy, `out` does not undo the wrapping.
        result = writer.cast(result, default)
    return writer.cast(result, request.out or default)


def _converter(dtype: DType) -> Callable[[Any], Any]:
    """The function that readies a number to be passed for `dtype`."""
    if dtype is bool_:
        return lambda x: int(bool(x))
    if dtype.is_complex:
        part = _converter(dtype.real)
        return lambda z: complex(part(complex(z).real), part(complex(z).imag))
    if dtype.is_float:
        return float if dtype is float64 else _for_float32
    least, greatest = dtype.bounds

    def checked(x: Any) -> int:
        if not least <= int(x) <= greatest:
            raise OverflowError(
                f"{x} does not fit {dtype}, the type that it meets; write it as a float, or widen "
                "the arithmetic with `dtype`"
            )
        return int(x)

    return checked


def _for_float32(x: Any) -> float:
    x = float(x)
    return x * math.inf if abs(x) >= _FLOAT32_OVERFLOW else x
