"""The planner is made to lower the precision unasked, and the checks must notice."""

import numpy as np
import pytest
from support.reference import check_product

import gemmsmith as gs
from gemmsmith import dtypes
from gemmsmith.bench.cases import Case
from gemmsmith.bench.operands import random_operands
from gemmsmith.bench.trials import Trial, attempt

LOWERINGS = [
    ("float32", "strict", "float16", "float32"),
    ("float64", "strict", "float32", "float32"),
    ("float16", "strict", "float16", "float16"),
    ("float32", "tf32x3", "float16", "float32"),
    ("float32", "tf32", "bfloat16", "float32"),
    ("float64", "flex32", "float32", "float64"),
]


@pytest.mark.parametrize(("dtype", "mode", "operands", "total"), LOWERINGS)
def test_a_lowered_precision_is_caught(monkeypatch, dtype, mode, operands, total):
    case = Case(m=24, n=24, k=16, dtype=dtypes.of(dtype), precision=mode)
    a, b, _ = random_operands(case)
    trial, keywords = Trial("cpu", "naive", case), {"precision": mode, "kernel": "naive"}
    check_product(a, b, **keywords)
    assert attempt(trial) is None

    levels = gs.Levels(dtype, operands, operands)
    lowered = gs.Precision(levels, levels, gs.Levels(dtype, dtype, total))
    for name in ("plan", "matmul"):
        call = getattr(gs, name)
        monkeypatch.setattr(gs, name, lambda *x, f=call, **kw: f(*x, **kw | {"precision": lowered}))
    assert gs.plan(a, b, **keywords).precision == lowered
    with pytest.raises(AssertionError, match="elements are wrong"):
        check_product(a, b, **keywords)
    assert "wrong" in attempt(trial)


def test_a_narrowed_result_is_caught(monkeypatch):
    a, plan = np.ones((2, 2), np.float32), gs.plan
    monkeypatch.setattr(gs, "plan", lambda *operands: plan(*operands, out_dtype="float16"))
    with pytest.raises(AssertionError, match="result's type"):
        check_product(a, a)
