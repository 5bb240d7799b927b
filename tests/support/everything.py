"""A pytest plugin that runs another library's tests under `enable(everything=True)`."""

import pytest

import gemmsmith as gs
from gemmsmith.hosts import faults

CANNOT_PASS = {}
"""The reason, by the end of a test's name."""

report = gs.enable(everything=True)


def pytest_collection_modifyitems(items):
    for item in items:
        for name, reason in CANNOT_PASS.items():
            if item.nodeid.endswith(name):
                item.add_marker(pytest.mark.xfail(reason=reason))


@pytest.fixture(scope="session", autouse=True)
def we_computed_products():
    yield
    assert report.taken > 0 and not faults._warned, report


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(str(report).partition("\n")[0])
