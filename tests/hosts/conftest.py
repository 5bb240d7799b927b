import numpy as np
import pytest

import gemmsmith as gs


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    gs.disable()


@pytest.fixture
def rng():
    return np.random.default_rng(14)


@pytest.fixture
def two_threads():
    earlier = gs.cpu.exchange_limit(2)
    yield
    gs.cpu.exchange_limit(earlier)
