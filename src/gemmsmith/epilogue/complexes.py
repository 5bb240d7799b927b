"""Functions of complex values, from those of their parts."""

from __future__ import annotations

import math

from gemmsmith import tracer
from gemmsmith.tracer import Complex, Value, constant, select
from gemmsmith.tracer.elementary import exponential, floats, logarithm, trigonometric


def absolute(z: Complex) -> Value:
    return floats.hypot(z.real, z.imag)


def divide(z: Complex, w: Complex) -> Complex:
    # Dividing through by the divisor's greater part keeps its square from overflowing.
    is_flat = abs(w.real) >= abs(w.imag)
    greater, lesser = select(is_flat, w.real, w.imag), select(is_flat, w.imag, w.real)
    first, second = select(is_flat, z.real, z.imag), select(is_flat, z.imag, z.real)
    ratio = select(lesser == 0, 0, lesser / greater)
    norm = greater + lesser * ratio
    imag = (second - first * ratio) / norm
    return Complex((first + second * ratio) / norm, select(is_flat, imag, -imag))


def reciprocal(z: Complex) -> Complex:
    return divide(Complex(constant(1, z.real.dtype), constant(0, z.real.dtype)), z)


def sign(z: Complex) -> Complex:
    length = select(z == 0, 1, absolute(z))
    return Complex(z.real / length, z.imag / length)


def sqrt(z: Complex) -> Complex:
    greater = tracer.sqrt(abs(z.real) * 0.5 + absolute(z) * 0.5)
    lesser = select(greater == 0, 0, abs(z.imag) / (2 * greater))
    lesser = select(abs(z.imag) == math.inf, math.inf, lesser)
    real, imag = select(z.real < 0, lesser, greater), select(z.real < 0, greater, lesser)
    return Complex(real, floats.copysign(imag, z.imag))


def exp(z: Complex) -> Complex:
    length = exponential.exp(z.real)
    imag = select(z.imag == 0, z.imag, length * trigonometric.sin(z.imag))
    return Complex(length * trigonometric.cos(z.imag), imag)


def log(z: Complex) -> Complex:
    return Complex(logarithm.log(absolute(z)), trigonometric.arctan2(z.imag, z.real))


def power(z: Complex, w: Complex) -> Value:
    exponent = w * log(z)
    return select(w == 0, 1, select((z == 0) & (w.real > 0), 0, exp(exponent)))


def sin(z: Complex) -> Complex:
    real = trigonometric.sin(z.real) * exponential.cosh(z.imag)
    return Complex(real, trigonometric.cos(z.real) * exponential.sinh(z.imag))


def cos(z: Complex) -> Complex:
    real = trigonometric.cos(z.real) * exponential.cosh(z.imag)
    return Complex(real, -trigonometric.sin(z.real) * exponential.sinh(z.imag))
