from types import SimpleNamespace

import pytest

from gemmsmith.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command in this process and an empty folder. An uncaught error fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, status=0):
        with pytest.raises(SystemExit) as ended:
            main([*line.split(), *map(str, more)])
        out, err = capsys.readouterr()
        assert ended.value.code == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run
