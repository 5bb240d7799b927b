"""A pytest plugin that runs another library's tests under `enable(everything=True)`."""

import pytest

import gemmsmith as gs
from gemmsmith.hosts import faults

report = gs.enable(everything=True)


@pytest.fixture(scope="session", autouse=True)
def we_computed_products():
    yield
    assert report.taken > 0 and not faults._warned, report


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(str(report).partition("\n")[0])
