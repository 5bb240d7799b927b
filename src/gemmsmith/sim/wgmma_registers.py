"""Watches the registers that wgmma reads and writes in the background."""

import numpy as np

from .errors import Fault, Kind
from .instruction import Step
from .lanes import Lanes


class WgmmaRegisters:
    def __init__(self, warps: int) -> None:
        self._issued: dict[Step, np.ndarray] = {}  # for each warp, when; 0 once waited for
        self._unfenced: dict[int, np.ndarray] = {}  # by slot, the warps that have written it
        self._never_fenced = np.ones(warps, bool)

    def touch(self, step: Step, lanes: Lanes) -> None:
        """Check an ordinary instruction."""
        for wgmma, times in self._issued.items():
            clash = not wgmma.wgmma_registers.isdisjoint(step.writes)
            clash = clash or not set(step.reads).isdisjoint(wgmma.writes)
            if clash and times[lanes.warps].any():
                message = f"a register of the wgmma at line {wgmma.line} is used before its wait"
                early = lanes.where(times.repeat(32) > 0)
                raise Fault(Kind.MISSING_WAIT, message, early.threads[0])
        for slot in step.writes:
            self._unfenced[slot] = self._unfenced.get(slot, False) | lanes.warp_mask

    def fence(self, lanes: Lanes) -> None:
        others = ~lanes.warp_mask
        self._never_fenced &= others
        left = {slot: warps & others for slot, warps in self._unfenced.items()}
        self._unfenced = {slot: warps for slot, warps in left.items() if warps.any()}

    def issue(self, step: Step, lanes: Lanes, now: int) -> None:
        unfenced = self._never_fenced
        for slot in self._unfenced.keys() & step.wgmma_registers:
            unfenced = unfenced | self._unfenced[slot]
        if unfenced[lanes.warps].any():
            message = "a wgmma.fence must come before the first wgmma, and after its registers' use"
            raise Fault(Kind.MISSING_FENCE, message, lanes.where(unfenced.repeat(32)).threads[0])
        self._issued.setdefault(step, np.zeros(len(unfenced), np.int32))[lanes.warps] = now

    def retire(self, lanes: Lanes, finished: np.ndarray) -> None:
        for step, times in list(self._issued.items()):
            times[lanes.warps] *= times[lanes.warps] > finished
            if not times.any():
                del self._issued[step]
