"""The family for brief products. It copies nothing, and one kernel serves every size.

kernels   outer products along rows, and dot products along K
planning  the choice between them, and their cost
brevity   which products are brief

`fitted` runs the same kernels, with a tile chosen for the product.
"""

from gemmsmith.cpu.kernels.direct import planning
from gemmsmith.schedule import Family
from gemmsmith.schedule.rewrites import Transpose

FAMILY = Family(
    "direct",
    planning.schedules,
    rewrites=(Transpose(planning.better_way),),
    objection=lambda problem, target: "the product would repay a closer fit",
    serves_groups=True,
)
