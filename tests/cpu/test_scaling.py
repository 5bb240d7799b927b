"""The division of work on machines of 8 to 192 cores, by `benchmarks/scaling.py`."""

import runpy
from pathlib import Path

import pytest

simulate = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "scaling.py")["simulate"]
CORES = 8, 64, 192


@pytest.mark.parametrize(
    ("shape", "efficiency", "traffic"),
    [
        ("1024x1024x1024", 0.6, 6),
        ("16384x256x256", 0.7, 3),
        ("128x4096x4096", 0.6, 4),
        ("64x64x1048576", 0.6, 2),
        ("500x500x20000", 0.45, 8),
        ("256x256x65536", 0.45, 8),
        ("8x4096x4096", 0.45, 1.1),
        ("512x128x128x64", 0.7, 1.3),
    ],
)
def test_more_cores_stay_busy_and_add_little_traffic(shape, efficiency, traffic):
    for cores, outcome in zip(CORES, simulate(shape, CORES), strict=True):
        assert outcome.speedup > efficiency * cores and outcome.traffic < traffic


def test_a_slow_core_gets_help_with_a_small_deep_block():
    (outcome,) = simulate("384x384x8192", [64], "packed")
    assert outcome.speedup > 32
