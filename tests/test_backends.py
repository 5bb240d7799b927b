from gemmsmith import backends


def test_a_new_back_end_needs_only_its_line_in_the_list(monkeypatch):
    kind = backends.Kind("abacus", "'abacus'", open=str.upper)
    monkeypatch.setattr(backends, "KINDS", (*backends.KINDS, kind))
    assert backends.named("abacus") == "ABACUS"
    names = ("abacus", "cpu", "cuda:1", "sim:H100", "H100")
    assert list(map(backends.or_simulated, names)) == [*names[:-1], "sim:H100"]
