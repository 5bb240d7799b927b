"""Time the programs of benchmarks/programs, from start to exit, under `python` and `gemmsmith run`.

python benchmarks/whole_programs.py [--rounds N] [NAME ...]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PROGRAMS = sorted((Path(__file__).parent / "programs").glob("*.py"))
RUN = ("-m", "gemmsmith", "run")


def timed(cache, *arguments):
    """Seconds, and the numbers that the program printed."""
    environment, start = os.environ | {"GEMMSMITH_CACHE_DIR": cache}, time.perf_counter()
    printed = subprocess.check_output([sys.executable, *arguments], env=environment)
    return time.perf_counter() - start, np.array(printed.split(), float)


def compare(program, rounds):
    with tempfile.TemporaryDirectory() as cache:
        first, found = timed(cache, *RUN, program)
        pairs = [(timed(cache, program), timed(cache, *RUN, program)) for _ in range(rounds)]
    np.testing.assert_allclose(found, pairs[0][0][1], rtol=0.02)
    plain, ours = (statistics.median(x[0] for x in side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(x[0] / y[0] for x, y in pairs)
    print(
        f"| `{program.stem}` | {plain:.2f} | {ours:.2f} | {ratio:.2f} | {first:.2f} |", flush=True
    )
    return ratio


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    chosen = [x for x in PROGRAMS if x.stem in options.names or not options.names]
    print("| Program | `python`, s | `gemmsmith run`, s | Ratio | First run, s |")
    ratios = [compare(program, options.rounds) for program in chosen]
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
