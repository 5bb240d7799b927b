import os
import tempfile

import pytest
from hypothesis import settings

# Tests leave the user's cache alone. Naming a folder keeps kernels from one run to the next.
_cache = tempfile.TemporaryDirectory(prefix="gemmsmith-tests-")
os.environ.setdefault("GEMMSMITH_CACHE_DIR", _cache.name)
# Each of the many child processes would otherwise compile the whole package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SWEEPS = ("tests/cuda/kernels/", "tests/cuda/parts/", "tests/gpu/kernels/")
"""Each GPU family's every tiling, on the simulator. The other tests try each family too."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SWEEPS):
            item.add_marker("emulated")
