from pathlib import Path

import pytest

from gemmsmith import dtypes
from gemmsmith.bench.cases import Case, from_shape, read_csv, select, sweep

CLEAN = "name,dtype,m,n,k,b_layout,target\nwide,float16,8,1024,64,col,1.5\n"
WIDE = Case(name="wide", dtype=dtypes.float16, m=8, n=1024, k=64, b_layout="col", target=1.5)


def read(tmp_path, content):
    path = tmp_path / "cases.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_csv(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n") + ",,,,\n\n",
        "\n" + CLEAN,
        CLEAN.replace("1024", "1024.0").replace("1.5", "1.50E+00"),
        CLEAN.replace("target", "target,remarks").replace("1.5", '1.5,"two\nlines"'),
        'Target,K,N,M,B Layout,DType,Name\n"1.5","64","1024","8","Col","Float16","wide"',
    ],
)
def test_files_as_they_are_saved(tmp_path, content):
    assert read(tmp_path, content) == [WIDE]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: .*header"),
        ("My cases\n" + CLEAN, "line 1: .*header.*begins with 'My cases'; remove any title"),
        ("sep=;\n" + CLEAN.replace(",", ";"), "line 1: .*begins with 'sep='; remove"),
        (CLEAN.replace("1.5", "1,5"), "line 2: .*a comma has split a number"),
        (CLEAN.replace("1.5", '"1,5"'), "line 2: .*decimal point"),
        (CLEAN + "Total,,8,1024,64", "line 3: a row of totals"),
        ("m,n,k\n", "no cases"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("dtype", "dtpye"), "unknown column 'dtpye'"),
        ("m,n,k,m\n1,2,3,4", "'m' appears twice"),
        (CLEAN.replace("1024", "1.024"), "line 2: n is '1.024'"),
        (CLEAN.replace("1024", '"1,024"'), "line 2: n is '1,024'"),
        (CLEAN.replace("1024", "1,024"), "line 2: .*no header"),
        (CLEAN.replace(",", ";").replace("1.5", "1,5"), "line 2: .*decimal point"),
        (CLEAN.replace("1024", ""), "line 2: .*no value for n"),
        (CLEAN.replace("1024", "0"), "line 2: n is 0"),
        (CLEAN.replace("float16", "fp16"), "line 2: 'fp16' is not a type"),
        (CLEAN.replace("col,", "diagonal,"), "line 2: b_layout is 'diagonal'"),
    ],
)
def test_bad_files_are_explained(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["cpu-cases.csv", "gpu-cases.csv"])
def test_the_projects_cases_have_distinct_names(name):
    cases = read_csv(Path(__file__).parents[2] / "benchmarks" / name)
    assert len({case.name for case in cases}) == len(cases) > 20


def test_shapes():
    assert from_shape("5") == Case(m=5, n=5, k=5)
    assert from_shape("2 × 3 × 4") == Case(m=2, n=3, k=4)
    assert from_shape("7x2x3x4") == Case(batch=7, m=2, n=3, k=4)
    for text in ("", "2x3", "2x-3x4", "1x2x3x4x5", "1e3"):
        with pytest.raises(ValueError, match="not a shape"):
            from_shape(text)


def test_selection_keeps_the_order():
    cases = [WIDE, *sweep("rows"), *sweep("squares")]
    assert [case.m for case in select(cases, ["1?x4096x*", "wide"])] == [8, 10, 12, 16, 17]
    assert select(cases, ["squares"]) == sweep("squares")
    assert select(cases, []) == cases
    with pytest.raises(ValueError, match="no group or case matches 'tall'"):
        select(cases, ["wide", "tall"])
