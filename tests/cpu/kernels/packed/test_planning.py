import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu.kernels.packed import planning
from gemmsmith.cpu.target import NAMED


def launch_for(shape, target, **keywords):
    """The operands are never read, so one element stands for all."""
    m, n, k = shape
    one = np.ones(1, np.float32)
    a, b = (np.lib.stride_tricks.as_strided(one, s, (4 * s[1], 4)) for s in ((m, k), (k, n)))
    return planning.launch(gs.plan(a, b, **keywords)._prepared.problem, target)


@pytest.mark.parametrize("target", NAMED.values(), ids=NAMED)
@pytest.mark.parametrize("shape", [(10**5,) * 3, (10**7, 64, 4096), (64, 10**7, 4096), (2048,) * 3])
def test_buffers_and_tasks_are_bounded(target, shape):
    for threads in (1, 64):
        launch = launch_for(shape, target, epilogue="relu")
        tasks = launch.divide(threads)
        assert tasks.scratch_bytes <= 8 << 20
        assert tasks.shared_bytes <= (16 + 5 * threads) << 20
        assert launch.seconds / tasks.total < 0.5


@pytest.mark.parametrize("target", NAMED.values(), ids=NAMED)
@pytest.mark.parametrize("shape", [(1024,) * 3, (50_000, 48, 512), (48, 50_000, 512)])
def test_there_is_work_for_64_cores(target, shape):
    alone, together = (launch_for(shape, target).divide(threads) for threads in (1, 64))
    assert together.total >= 64
    assert together.sizes.depth == alone.sizes.depth
