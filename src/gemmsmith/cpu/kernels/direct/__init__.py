"""The family for brief products. It copies nothing, and one kernel serves every size.

kernels   outer products along rows, and dot products along K
planning  the choice between them, their cost, and which products are brief
"""

from gemmsmith.cpu.kernels.direct import planning
from gemmsmith.schedule import Family
from gemmsmith.schedule.rewrites import Transpose

FAMILY = Family(
    "direct",
    planning.schedules,
    (Transpose(planning.better_way),),
    claims=planning.is_brief,
    serves_groups=True,
    objection=planning.objection,
)
