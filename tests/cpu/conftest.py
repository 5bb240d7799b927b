import numpy as np
import pytest

from gemmsmith.cpu import threads


@pytest.fixture(autouse=True)
def _restore_the_thread_limit():
    before = threads.exchange_limit(None)
    yield
    threads.exchange_limit(before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
