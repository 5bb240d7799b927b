"""The `simt` family as NVIDIA's GPUs run it: float64 goes to tensor cores where they have them."""

from __future__ import annotations

from gemmsmith.cuda.gpus import Gpu
from gemmsmith.dtypes import float64
from gemmsmith.gpu.kernels import simt
from gemmsmith.gpu.kernels.simt import Tiling
from gemmsmith.gpu.panels import PanelForm
from gemmsmith.gpu.thread_tiles import ThreadTile
from gemmsmith.gpu.threads import lane_id
from gemmsmith.problem import Problem
from gemmsmith.tracer import Complex, Type, Value, native, target, vector


class DoubleMmas(ThreadTile):
    """The float64 tensor cores of the A100 and H100, which round as FMAs do and are twice as fast.

    Lane 4g + t gives an instruction row g of A and column g of B at the K position t, and gets
    columns 2t and 2t + 1 of row g. Here t goes through its own quarter of a step, which the panels'
    skew puts in its own banks, and each element of a vector goes to a separate instruction.
    """

    instruction, columns_per_factor = "mma", 2

    def __init__(self, a: PanelForm, b: PanelForm, shape: tuple[int, int], blocked: bool) -> None:
        super().__init__(a, b, shape, blocked)
        self.rows = range(0, 8 * shape[0], 8 * a.lanes)
        self.columns = range(0, 4 * shape[1], 8 * a.lanes)
        g, t, (top, left) = lane_id() // 4, lane_id() % 4, self._warp_corner(b)
        self.row, self.column = top + g * a.lanes, left + 2 * t * a.lanes
        self.depths = list(range(a.depth // 4))
        quarter = a.line(t * (a.depth // 4)), b.line(t * (a.depth // 4))
        self.first_factors = (quarter[0] + self.row, quarter[1] + left + g * a.lanes)

    def add_product(self, xs: Value, ys: Value) -> None:
        for i in range(0, xs.lanes, 2):
            upper, lower = (list(sums.value) for sums in self.sums[i : i + 2])
            for j, y in enumerate(ys):
                even = j // self.lanes * self.lanes + j
                odd = even + self.lanes
                sums = vector([upper[even], upper[odd], lower[even], lower[odd]])
                upper[even], upper[odd], lower[even], lower[odd] = _mma(xs[i : i + 2], y, sums)
            self.sums[i].value, self.sums[i + 1].value = vector(upper), vector(lower)


def _mma(x: Value, y: Value, sums: Value) -> Value:
    """Add the product of 16 x 4 and 4 x 8 fragments."""
    if isinstance(x, Complex) and isinstance(y, Complex) and isinstance(sums, Complex):
        return Complex(
            _mma(-x.imag, y.imag, _mma(x.real, y.real, sums.real)),
            _mma(x.imag, y.real, _mma(x.real, y.imag, sums.imag)),
        )
    if x.lanes == 2 and not target().has("mma.m16n8k4.f64"):
        return vector([_mma(x[0], y, sums[:2]), _mma(x[1], y, sums[2:])])
    opcode = f"mma.sync.aligned.m{8 * x.lanes}n8k4.row.col.f64.f64.f64.f64"
    template = opcode + " {$out}, {$0}, {$1}, {$2}"
    return native(template, x, y, sums, result=Type(float64, sums.lanes))


TILINGS = (
    Tiling((128, 128), (8, 8), 16, 1.5, DoubleMmas),
    Tiling((128, 64), (8, 8), 16, 1.5, DoubleMmas),
    Tiling((64, 64), (4, 8), 32, 1.3, DoubleMmas),
    Tiling((64, 32), (4, 4), 32, 1.1, DoubleMmas),
    Tiling((32, 32), (2, 4), 32, 0.8, DoubleMmas),
)


def _tilings(problem: Problem, gpu: Gpu) -> tuple[Tiling, ...]:
    # Tensor cores take K in another order than the one that reproducible products keep to.
    is_double = problem.precision.acc.register.real is float64
    return (
        TILINGS if is_double and gpu.has("mma.f64") and not problem.reproducible else simt.TILINGS
    )


FAMILY = simt.family(_tilings)
