"""Each folder here holds one release's public surface, and files that the release stored.

The folders are never edited. A new release adds one, with the same file names.
"""

from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
assert RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param
