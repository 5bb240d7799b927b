"""A problem's schedule on a real GPU, for arrays on that GPU or on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gemmsmith.cuda.choice import Choice, choose
from gemmsmith.cuda.driver import first_use, tuning
from gemmsmith.cuda.driver.device import Device, is_capturing
from gemmsmith.cuda.driver.launches import Launcher
from gemmsmith.cuda.driver.transfers import Run, on_device, run_on_host_arrays
from gemmsmith.cuda.executable import GpuExecutable
from gemmsmith.cuda.extents import extents, with_extents
from gemmsmith.problem import Problem


class OnDevice(GpuExecutable):
    """It puts its kernels in the caller's stream, and never waits for that stream."""

    def __init__(self, problem: Problem, device: Device, kernel: str | None = None) -> None:
        self.device, self._kernel = device, kernel
        self._launch: Run = self._launch_first
        super().__init__(problem, device.gpu, self._choose(problem))

    @property
    def details(self) -> Mapping[str, str]:
        return {**super().details, "first-use check": first_use.verdict(self.device, self.schedule)}

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int = 0) -> None:
        self._launch(addresses, scalars, stream)

    def _choose(self, problem: Problem) -> Choice:
        gpu, disabled = self.device.gpu, self.device.disabled
        tuned = tuning.winner(problem, gpu)
        return choose(problem, gpu, self._kernel, disabled=disabled, tuned=tuned)

    def _launch_first(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        """Check and load the kernels. While a graph is being captured, the check is put off."""
        with self.device.current():
            capturing = is_capturing(stream)
            while (
                not capturing
                and first_use.check(self.device, self.problem, self.schedule) == "failed"
            ):
                self.schedule, self.passed_over = self._choose(self.problem)
            launcher = Launcher(self.device, self.schedule)
        if not capturing:
            self._launch = launcher.launch
        launcher.launch(addresses, scalars, stream)


class OnHost(OnDevice):
    """It copies the arrays to the GPU, and returns once the result is back."""

    def __init__(self, problem: Problem, device: Device, kernel: str | None = None) -> None:
        self._hosts = extents(problem)
        copies = [on_device(host) for host in self._hosts]
        super().__init__(with_extents(problem, copies), device, kernel)

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int = 0) -> None:
        run_on_host_arrays(self.device, self._launch, self._hosts, addresses, scalars)
