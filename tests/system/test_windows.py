import ctypes
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from support.machines import open_to_all
from support.programs import passes

import gemmsmith as gs
from gemmsmith import cache, system
from gemmsmith.drafts import replacing

pytestmark = pytest.mark.needs("windows")


@pytest.fixture
def kernel32(monkeypatch):
    """Replaces functions, to stand for a machine that is not at hand."""
    from gemmsmith.system import windows

    return lambda **new: [monkeypatch.setattr(windows.kernel32, *x) for x in new.items()]


def test_the_machine():
    sizes = system.current.cache_sizes()
    assert 16 << 10 <= sizes[1] <= 128 << 10 and sizes[1] < sizes[2] <= 4 << 20
    assert 1 << 30 < system.current.physical_memory() < 1 << 46


def test_the_affinity_mask_limits_the_threads():
    passes("""
    import ctypes, gemmsmith.system
    assert ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
    assert gemmsmith.system.current.usable_cores() == 1
    """)


@pytest.mark.parametrize(
    ("flags", "rate", "cores"), [(0, 0, 96), (5, 1000, 10), (17, 2500 << 16 | 100, 24), (3, 5, 96)]
)
def test_every_group_counts_within_a_jobs_quota(kernel32, flags, rate, cores):
    def quota(job, kind, limit, size, length):
        limit[:] = flags, rate
        return 1

    kernel32(
        GetActiveProcessorGroupCount=lambda: 2,
        GetActiveProcessorCount=lambda group: 48,
        QueryInformationJobObject=quota,
    )
    assert system.current.usable_cores() == cores


def test_windows_10_is_told_to_use_every_group(kernel32, monkeypatch):
    placed = []
    monkeypatch.setattr("gemmsmith.system.windows._SPANS_GROUPS", 1 << 30)
    kernel32(
        GetActiveProcessorGroupCount=lambda: 2,
        GetActiveProcessorCount=lambda group: (3, 2)[group],
        SetThreadGroupAffinity=lambda thread, affinity, earlier: placed.append(tuple(affinity)),
    )
    harmless = ctypes.cast(ctypes.windll.kernel32.Sleep, ctypes.c_void_p).value
    system.current.start_threads("test", harmless, dict.fromkeys(range(1, 7), 0))
    assert placed == [(7, 0), (7, 0), (3, 1), (3, 1), (7, 0), (7, 0)]


@pytest.mark.parametrize(
    ("entries", "is_private"),
    [("", True), ("(A;OICI;FR;;;WD)", True), ("(A;OICI;FW;;;WD)", False)],
)
def test_only_rights_to_write_make_a_folder_public(tmp_path, entries, is_private):
    open_to_all(tmp_path, entries)
    assert system.current.is_private(tmp_path) == is_private


def test_a_private_folder_names_its_user(tmp_path):
    """Not only its owner, which is the administrators if it was made in an elevated prompt."""
    from gemmsmith.system import windows_access as access

    open_to_all(tmp_path)
    system.current.make_private(folder := tmp_path / "cache")
    content = access._descriptor(str(folder), access._ACL)
    assert access._user() in access._writers(content, int.from_bytes(content[16:20], "little"))
    assert system.current.is_private(folder)
    with pytest.raises(FileExistsError):
        system.current.make_private(folder)


def test_a_replaced_file_keeps_its_access_list(tmp_path):
    (path := tmp_path / "file").write_text("old")
    open_to_all(path)
    with replacing(path) as draft:
        draft.write_text("new")
        assert system.current.is_private(draft)
    assert path.read_text() == "new" and not system.current.is_private(path)


def test_a_folder_that_refuses_a_file_is_asked_once(tmp_path, monkeypatch):
    """`os.access` ignores access lists, so `tempfile` takes a refusal for a name that is in use."""
    asked = []

    def refuse(path, *arguments, **keywords):
        assert not asked, "it tried another name"
        asked.append(path)
        raise PermissionError(13, "Access is denied")

    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("os.open", refuse)
    with pytest.warns(RuntimeWarning, match="Access is denied"):
        cache.store("key", b"code")
    monkeypatch.setattr("os.mkdir", refuse)
    for attempt in (
        replacing(tmp_path / "file").__enter__,
        partial(system.current.nameless_file, "."),
    ):
        asked.clear()
        with pytest.raises(PermissionError, match="Access is denied"):
            attempt()


def test_a_nameless_file_goes_with_its_mapping(tmp_path):
    with system.current.nameless_file(str(tmp_path)) as file:
        mapped = np.memmap(file, np.uint8, "w+", shape=5000)
    mapped[:] = 1
    assert mapped.sum() == 5000
    del mapped
    assert not list(tmp_path.iterdir())


def test_a_mapped_file_is_replaced_only_once_it_is_dropped(tmp_path):
    path, w = tmp_path / "model.gguf", np.ones((2, 32), np.float32)
    gs.save_gguf(path, {"old": w})
    loaded = gs.load_gguf(path)
    with pytest.raises(
        PermissionError, match=r"model\.gguf: Windows replaces no file that is open"
    ):
        gs.save_gguf(path, {"new": w})
    assert list(loaded) == ["old"] and list(tmp_path.iterdir()) == [path]
    del loaded
    gs.save_gguf(path, {"new": w})
    assert list(gs.load_gguf(path)) == ["new"]


def test_ctrl_c_ends_a_product_that_would_take_minutes():
    script = """
import ctypes, threading, numpy as np, gemmsmith as gs
kernel32 = ctypes.windll.kernel32
kernel32.SetConsoleCtrlHandler(None, False)  # A parent may have had it ignored.
row = np.broadcast_to(np.float32(1), (5000, 1 << 20))
out = np.zeros((5000, 5000), np.float32)
plan = gs.plan(row, row.T, out)
def press():
    while not out[0, 0]:
        threading.Event().wait(0.05)
    kernel32.GenerateConsoleCtrlEvent(0, 0)
threading.Thread(target=press).start()
try:
    plan(row, row.T, out)
except KeyboardInterrupt:
    print(gs.matmul(row[:300, :500], row[:300, :500].T).min())
"""
    # It has a console of its own, since all that share one get its Ctrl-C.
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        timeout=200,
        creationflags=subprocess.CREATE_NO_WINDOW,
    )
    assert done.stdout == "500.0\n", done.stderr
