"""A plugin that runs the CPU tests which need only NumPy, as under Wine and QEMU.

It leaves out tests for another system, CPU or device, and those that turn out to use a package
that gemmsmith does not require. Any other test that skips fails.
"""

import re
import subprocess
import sys
from importlib.machinery import ModuleSpec, PathFinder
from itertools import groupby
from pathlib import Path

import pytest

from gemmsmith.cpu import target
from support import machines

ABSENT = "torch jax dask distributed scipy numba pint xarray gevent matplotlib peft safetensors"
"""A test module may import these, and keep its tests that do not use them."""
PATIENCE = 10
"""A test's child process gets this many times as long as the test allows it."""
_REQUIRED = {
    *sys.stdlib_module_names,
    *("gemmsmith", "support", "numpy", "ml_dtypes", "llvmlite", "opt_einsum", "threadpoolctl"),
    *("platformdirs", "typer", "rich", "pytest", "hypothesis", "mpmath", "gguf"),
}
_ON_A_GPU = re.compile(r"sim:|sm_\d|a_gpu|webgpu|simulat")


class Absent:
    """What a test module gets for such a package. Once tests run, any use of it raises."""

    is_inert = True

    def __init__(self, name):
        vars(self).update(_package=name.partition(".")[0], __path__=[])

    def __getattr__(self, name):
        if name.startswith(("_", "pytest") if Absent.is_inert else "__"):
            raise AttributeError(name)
        return self()

    def __call__(self, *arguments, **keywords):
        if not Absent.is_inert:
            raise ModuleNotFoundError(f"No module named {self._package!r}")
        return self

    def __mro_entries__(self, bases):
        return ()

    create_module = staticmethod(lambda spec: Absent(spec.name))
    exec_module = staticmethod(lambda module: None)


class Finder(PathFinder):
    """It also hides them where they are installed, and `tests/torch`, which would pass for one."""

    @classmethod
    def find_spec(cls, name, path=None, module=None):
        if name.partition(".")[0] not in ABSENT.split():
            return super().find_spec(name, path, module)
        importer = sys._getframe(1)
        while importer.f_code.co_filename.startswith("<frozen importlib"):
            importer = importer.f_back
        is_for_a_test = Absent.is_inert and "test_" in importer.f_globals["__name__"]
        return ModuleSpec(name, Absent) if is_for_a_test else None


sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def _communicate(process, input=None, timeout=None, natively=subprocess.Popen.communicate):
    return natively(process, input, timeout and PATIENCE * timeout)


subprocess.Popen.communicate = _communicate


def _needs_more(text):
    missing = set(re.findall(r"No module named .?'(\w+)", text))
    return bool(missing - _REQUIRED) or "'Absent' object" in text


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    for name in [name for name, x in sys.modules.items() if type(x) is Absent]:
        del sys.modules[name]  # Or gemmsmith would take it for the real one.
    if not report.passed and _needs_more(str(report.longrepr)):
        report.outcome, report.longrepr = "passed", None
    elif report.skipped:
        report.outcome, report.longrepr = "failed", f"a skip fails here: {report.longrepr}"
    return report


def pytest_addoption(parser):
    parser.addoption("--cases", help="A file with lines of a count and a test, which runs so many.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    Absent.is_inert, kept, limits = False, [], _limits(config.getoption("cases"))
    for test, group in groupby(filter(_belongs, items), lambda x: x.nodeid.partition("[")[0]):
        cases = list(group)
        count = min(limits.pop(test, len(cases)), len(cases))
        kept += [cases[i * len(cases) // count] for i in range(count)]
    if limits:
        raise pytest.UsageError(f"--cases names tests that do not exist: {', '.join(limits)}")
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def _limits(path):
    lines = Path(path).read_text().splitlines() if path else ()
    return {f"tests/{x[1]}": int(x[0]) for x in map(str.split, lines) if x[0] != "#"}


def _belongs(item):
    for value in item.callspec.params.values() if hasattr(item, "callspec") else ():
        if type(value) is Absent:
            return False
        forced = isinstance(value, str) and target.NAMED.get(value)
        if forced and (not target.runs_here(forced) or value == target.host().name):
            return False
    if hasattr(item.module, "is_left_out") and item.module.is_left_out(item):
        return False
    return not machines.lacks(item) and not _ON_A_GPU.search(item.name)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and _needs_more(f"{call.excinfo.value} {report.longrepr} {report.capstderr}"):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "needs more than NumPy")
    elif report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a skip fails here: {report.longrepr}"
    return report


def pytest_report_teststatus(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        return "need more than NumPy", "-", "NEEDS MORE THAN NUMPY"
