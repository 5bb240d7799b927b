"""Timing a case on the CPU, beside NumPy and PyTorch at the same thread count."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import repeat
from typing import Any

from threadpoolctl import threadpool_info, threadpool_limits

import gemmsmith as gs
from gemmsmith.bench.cases import Case
from gemmsmith.bench.contenders import OURS, Contender, numpy_peer, torch_peer, versions
from gemmsmith.bench.operands import quantized, random_operands
from gemmsmith.bench.reference import Reference
from gemmsmith.bench.roofline import Roofline
from gemmsmith.bench.rounds import Measurement, Race
from gemmsmith.cpu.target import host
from gemmsmith.problem import Unsupported

SHORTEST_SAMPLE = 200e-6  # Shorter calls are timed in groups, so that the clock costs nothing.
PAUSE = 0.012  # Longer than a scheduler tick, at which other threads' time is counted.
LONGEST_SPIN = 0.4
HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class CpuBench:
    def __init__(self, peers: Sequence[str], threads: int | None, roofline: bool) -> None:
        self.peers, self.threads = peers, threads or gs.get_num_threads()
        with thread_count(self.threads, peers):
            self.facts = _describe(peers)
        self.roofline = Roofline(self.threads) if roofline else None
        if self.roofline:
            self.facts |= self.roofline.describe()

    def measure(self, case: Case, race: Race, kernel: str | None) -> Measurement:
        a, b, bias = operands = random_operands(case)
        if case.weights:
            b, operands = quantized(case, operands)
        given = {"bias": bias, "kernel": kernel}
        keywords = case.keywords | {name: x for name, x in given.items() if x is not None}
        try:
            plan = gs.plan(a, b, **keywords)
        except Unsupported as reason:
            return Measurement(case, failures={OURS: f"refused: {reason}"})

        makers: dict[str, Any] = {"numpy": numpy_peer, "torch": torch_peer}
        peers = filter(None, (makers[name](case, operands) for name in self.peers))
        contenders = [Contender(OURS, partial(gs.matmul, a, b, **keywords)), *peers]
        with thread_count(self.threads, self.peers):
            reference = Reference(case, operands, on_cpu=True)
            measurement = race.run(case, contenders, reference, time_calls)
        if self.roofline and not case.weights:
            wait_until_idle()
            measurement.roofline_seconds = self.roofline.seconds(case)
        return replace(measurement, kernel=plan.kernel)


def time_calls(call: Callable[[], Any], seconds: float) -> list[float]:
    """The times of calls made for about `seconds`, once every other library's threads sleep."""
    wait_until_idle()
    return time_at_once(call, seconds)


def time_at_once(call: Callable[[], Any], seconds: float, fewest: int = 1) -> list[float]:
    deadline = time.perf_counter() + seconds
    times: list[float] = []
    group = 1
    while len(times) < fewest or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in repeat(None, group):
            call()
        times.append((time.perf_counter() - start) / group)
        group = max(1, int(SHORTEST_SAMPLE / times[-1]))
    return times[1:] or times  # The first call woke the threads.


def wait_until_idle() -> None:
    for _ in range(int(LONGEST_SPIN / PAUSE)):
        before = time.process_time()
        time.sleep(PAUSE)
        if time.process_time() - before < PAUSE / 10:
            return


@contextmanager
def thread_count(threads: int, peers: Sequence[str]) -> Iterator[None]:
    """Hold gemmsmith and the peers to one number of threads."""
    libraries = [import_module("torch")] if "torch" in peers else []
    earlier = [library.get_num_threads() for library in libraries]
    try:
        with threadpool_limits(threads, user_api="blas"):  # gemmsmith is one of these.
            for library in libraries:
                library.set_num_threads(threads)
            yield
    finally:
        for library, count in zip(libraries, earlier, strict=True):
            library.set_num_threads(count)


def _describe(peers: Sequence[str]) -> dict[str, str]:
    """The machine and the libraries, down to the BLAS kernel that NumPy runs."""
    facts = {"cpu": f"{host().cpu} ({host().name})", "threads": str(gs.get_num_threads())}
    facts |= versions(peers)
    for pool in threadpool_info():
        if pool["user_api"] == "blas" and pool["internal_api"] != OURS:
            kernel = pool.get("architecture", "unnamed")
            facts[pool["internal_api"]] = f"{pool['version']} ({kernel} kernel)"
    # These make OpenBLAS use another CPU's kernels or block sizes, so they belong in the record.
    return facts | {name: os.environ[name] for name in HANDICAPS if name in os.environ}
