"""The packed family on instruction sets that this machine may lack."""

import re

import numpy as np
import pytest
from support.emulated import multiply_on_neon, needs_qemu
from support.machines import ALDER_LAKE
from support.operands import random_array
from support.reference import assert_product

import gemmsmith as gs
from gemmsmith.cpu.backend import Cpu
from gemmsmith.cpu.kernels.packed.config import UNROLL
from gemmsmith.cpu.kernels.packed.tiling import configure
from gemmsmith.cpu.target import AVX2, AVX512, NEON, NEON_MATRIX


@needs_qemu
@pytest.mark.parametrize(
    ("lhs", "rhs", "dtype", "layout"),
    [
        ("float32", "float32", None, "row"),
        ("float64", "float64", None, "col"),
        ("float16", "float16", None, "step2"),
        ("complex64", "complex64", None, "col"),
        ("int8", "int8", "int32", "row"),
        ("int8", "uint8", "int32", "col"),
        ("uint8", "int8", "int64", "row"),
        ("uint8", "uint8", "uint32", "col"),
        ("int16", "int16", None, "row"),
        ("int64", "int64", None, "col"),
        ("bool", "bool", None, "row"),
    ],
)
def test_neon(tmp_path, lhs, rhs, dtype, layout):
    rng, k = np.random.default_rng(0), 37 if lhs == "bool" else 1303
    a, b = random_array(rng, (21, k), lhs, layout), random_array(rng, (k, 31), rhs, layout)
    result = multiply_on_neon(a, b, tmp_path, kernel="packed", threads=3, dtype=dtype)
    assert_product(result, a, b, dtype=dtype)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        (AVX2, "float32", "vfmadd231ps"),
        (AVX2, "complex64", "vfnmadd231ps"),
        (AVX2, "int16", "vpmaddwd"),
        (ALDER_LAKE, "int8", "vpdpbusd"),
        (ALDER_LAKE, "int16", "vpdpwssd"),
        (AVX512, "float32", "vfmadd231ps"),
        (AVX512, "int32", "vpmulld"),
        (AVX512, "bfloat16", "vdpbf16ps"),
        (AVX512, "int8", "vpdpbusd"),
        (AVX512, "int16", "vpdpwssd"),
        (NEON, "float32", "fmla"),
        (NEON, "int8", "sdot"),
        (NEON_MATRIX, "int8", "smmla"),
        (NEON_MATRIX, "bfloat16", "bfmmla"),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_the_tile_stays_in_registers(target, dtype, instruction):
    a = random_array(np.random.default_rng(0), (64, 64), dtype)
    assembly = Cpu(target).prepare(gs.plan(a, a)._prepared.problem, "packed").source()
    loops = re.findall(r"\n(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+)\t\1\n", assembly)
    innermost = max((body for _, body in loops), key=lambda body: body.count(instruction))

    config = configure(gs.plan(a, a)._prepared.problem, target)
    assert innermost.count(instruction) == config.rows * config.vectors * UNROLL
    assert not re.search(r"[yz]mm.*%rsp|%rsp.*[yz]mm|\tq\d.*\[sp", innermost)
