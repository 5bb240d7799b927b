import random
import re
from pathlib import Path

import numpy as np
import pytest
from support.snippets import run, text

from gemmsmith import sim
from gemmsmith.sim.compiler import compile_kernel
from gemmsmith.sim.parser import find_kernel

TRITON = sorted(Path(__file__).with_name("triton").glob("*.ptx"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate.b32 %r0;", "unknown instruction frobnicate.b32"),
        ("add.wide.s32 %r0, %r0, 1;", "unknown instruction"),
        ("add.s32 %r0, %r0;", "takes 3 operands"),
        ("add.s32 %r0, %r0, 1", "takes 3 operands"),
        ("add.s32 %r160, %r0, 1;", "not a declared register"),
        ("add.s32 %r0, nobody, 1;", "nobody"),
        ("add.s32 %r0, %d0, 1;", "64 bits"),
        ("add.f32 %r0, %r0, 1;", "floating constant"),
        ("@%r0 ret;", "32 bits"),
        ("bra nowhere;", "no label"),
        ("twice: twice:", "defined twice"),
        ("ld.shared.v2.b32 {%r0}, [slot];", "vector of 2"),
        ("ld.shared.b32 %r0, slot;", "expected an address"),
        (".local .b8 stack[8];", "not supported"),
        ("#include <cuda.h>", "cannot read"),
        ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [slot], {%r0};", "needs sm_90"),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, %r0, %r1;", "needs sm_89"),
        ("wgmma.fence.sync.aligned;", "needs sm_90a"),
    ],
)
def test_errors_name_their_line(line, message):
    body = f"/* two\nlines */ // ; }} \n{line}\nmov.b32 %r0, 0;"
    with pytest.raises(sim.PTXError, match=message) as caught:
        run(body, target="sm_80")
    assert text(body).split("\n")[caught.value.line - 1] == line


@pytest.mark.parametrize("use", ["ld.const.f32 %r0, [c+4];", "mov.u64 %d0, c;"])
@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (".const .align 4 .b8 c[8];", "c is constant memory, which is not supported"),
        (".visible .const .f32 b, c[2] = {1.0, 2.0};", "c is constant memory"),
        (".global .align 4 .u32 c = 3;", "c is a module-level variable"),
        (".extern .func (.param .b32 r) vprintf(.param .b64 x);", "calls are not supported"),
    ],
)
def test_what_a_module_may_not_use_is_named(declaration, message, use):
    with pytest.raises(sim.PTXError, match=message):
        sim.launch(text(use).replace(".extern", declaration + ".extern"), [], grid=1, block=1)


@pytest.mark.parametrize("ptx", ["", "\0", ".entry k() {}", text("")[:-3], text("") + "}"])
def test_text_that_is_no_module(ptx):
    with pytest.raises(sim.PTXError):
        sim.launch(ptx, [], grid=1, block=1)


def test_windows_line_ends_and_a_byte_order_mark():
    out = np.zeros(32, np.int32)
    ptx = "\ufeff" + text("st.global.b32 [my0], tid;", out).replace("\n", "\r\n")
    sim.launch(ptx, [out], grid=1, block=32)
    np.testing.assert_array_equal(out, np.arange(32))


def abridged(ptx):
    """The text with one example of each opcode, so that mutations meet them all equally often."""
    seen, lines = set(), []
    for line in ptx.split("\n"):
        opcode = re.match(r"\s*(?:@\S+\s+)?([a-z][\w.:]*)[^;]*;\s*$", line)
        if not line.strip().startswith("//") and not (opcode and opcode[1] in seen):
            lines.append(line)
        seen.add(opcode and opcode[1])
    return "\n".join(filter(str.strip, lines))


ODDITIES = [*'{}[](),;:|!@-+_<>"\n\0é٣', "", "/*", "0", "09", "0f1", "9" * 5000, "1e999", ".pred"]


def mutant(tokens, rng):
    tokens = tokens.copy()
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(tokens))
        tokens[at : at + rng.randint(0, 2)] = [rng.choice(rng.choice([tokens, ODDITIES]))]
    return "".join(tokens[: rng.randrange(len(tokens))] if rng.random() < 0.05 else tokens)


@pytest.mark.parametrize("path", TRITON, ids=lambda path: path.stem)
def test_damaged_text_raises_only_ptx_errors(path):
    rng, ptx = random.Random(0), abridged(path.read_text())
    compile_kernel(find_kernel(ptx, None))
    tokens, refused = re.findall(r"\.?[\w%$]+\s*|\S\s*", ptx), 0
    for _ in range(200):
        damaged = mutant(tokens, rng)
        try:
            compile_kernel(find_kernel(damaged, None))
        except sim.PTXError as error:
            assert 1 <= error.line <= damaged.count("\n") + 1
            refused += 1
    assert refused > 130
