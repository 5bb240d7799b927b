"""Ways to turn a problem into others. A family lists those that it wants, each with its policy."""

from gemmsmith.schedule.rewrites.copy import Copy, Wanted
from gemmsmith.schedule.rewrites.split_k import Cut, SplitK
from gemmsmith.schedule.rewrites.strassen import Strassen
from gemmsmith.schedule.rewrites.three_real import ThreeReal
from gemmsmith.schedule.rewrites.transpose import Transpose

__all__ = ["Copy", "Cut", "SplitK", "Strassen", "ThreeReal", "Transpose", "Wanted"]
