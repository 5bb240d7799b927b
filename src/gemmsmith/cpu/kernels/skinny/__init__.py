"""The family that reads its larger operand once, where it lies.

dots      the kernel for an operand that is contiguous along K
strips    the kernel for one that is contiguous across K
sweeps    the same for very few rows and a wide operand. It shares `steps` with `strips`
methods   each kernel's tile and cost
planning  the choice between them, and the division into blocks
cutting   when the result is too small to divide, and K must be
"""

from gemmsmith.cpu.kernels.skinny import cutting, planning
from gemmsmith.schedule import Family
from gemmsmith.schedule.rewrites import Transpose

FAMILY = Family(
    "skinny", planning.schedules, (Transpose(planning.better_way),), objection=cutting.starvation
)
