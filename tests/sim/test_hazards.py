"""Each hazard fires on a broken kernel, and stays quiet on the sound one beside it."""

import pickle

import numpy as np
import pytest
from support.snippets import hazard, run, without

from gemmsmith.sim.host import Region


def words(count=64):
    return np.arange(count, dtype=np.int32)


@pytest.mark.parametrize(
    ("access", "kind", "thread"),
    [
        ("ld.global.b32 %r0, [my0+4];", "out of bounds", 31),
        ("st.global.b32 [my0+-4], 0;", "out of bounds", 0),
        ("ld.global.v2.b32 {%r0, %r1}, [my0];", "misaligned", 1),
        ("ld.param.b64 %d0, [p0+8];", "out of bounds", 0),
        ("st.shared.b32 [slot+8072], 0;", "out of bounds", 30),
        ("ld.shared.b32 %r0, [slot+-4];", "out of bounds", 0),
        ("ld.shared.b32 %r0, [slot+2];", "misaligned", 0),
        ("cp.async.ca.shared.global [slot], [arg0], 8;", "misaligned", 1),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [slot];", "misaligned", 1),
        ("@first trap;", "illegal", 0),
    ],
)
def test_bad_addresses(access, kind, thread):
    assert hazard(kind, access, access, words()[16:48]).thread == thread


def test_a_read_only_array_is_left_as_it_was():
    array = words()
    array.flags.writeable = False
    assert "read-only" in str(hazard("out of bounds", "st.", "st.global.b32 [my0], 7;", array))
    np.testing.assert_array_equal(array, words())


def test_a_hazard_names_its_block_and_survives_pickling():
    body = "mov.u32 %r0, %ctaid.y; mad.wide.u32 %d0, %r0, 4, arg0;\nst.global.b32 [%d0], 1;"
    error = pickle.loads(pickle.dumps(hazard("out of bounds", "st.", body, words(2), grid=(1, 3))))
    assert error.block == (0, 2, 0)
    assert "offset 8 in an array of 8 bytes" in str(error)


def exchange(distance, barrier):
    return f"""
        st.shared.b32 [slot], tid;
        {barrier} // written
        xor.b32 %r0, slot, {4 * distance};
        ld.shared.b32 %r1, [%r0];
        st.global.b32 [my0], %r1;
        {barrier} // read
        st.shared.b32 [slot], -1;
    """


@pytest.mark.parametrize(("distance", "barrier"), [(32, "bar.sync 0;"), (1, "bar.warp.sync -1;")])
def test_races(distance, barrier):
    body, out = exchange(distance, barrier), words()
    run(body, out, block=64)
    np.testing.assert_array_equal(out, words() ^ distance)
    hazard("race", "ld.shared", without(body, f"{barrier} // written"), out, block=64)
    hazard("race", "[slot], -1", without(body, f"{barrier} // read"), out, block=64)


def test_a_barrier_orders_only_the_warps_that_meet_at_it():
    halves = "shr.u32 %r5, tid, 6; bar.sync %r5, 64;"
    run(exchange(32, halves), words(128), block=128)
    hazard("race", "ld.shared", exchange(64, halves), words(128), block=128)
    hazard("race", "ld.shared", exchange(32, "bar.warp.sync -1;"), words(), block=64)


def test_writes_collide_only_on_the_same_byte_with_different_values():
    run("add.u32 %r0, base, tid; st.shared.b8 [%r0], tid; st.shared.b32 [base+64], 5;", block=64)
    hazard("race", "st.shared", "st.shared.b32 [base], tid;")
    hazard("race", "+4]", "st.shared.b32 [slot], tid;\nst.shared.b32 [slot+4], tid;")


def test_a_race_is_found_even_when_the_warps_ran_in_a_lucky_order():
    body = """
        setp.ge.u32 %p0, tid, 32;
        @%p0 bra consumer;
        st.shared.b32 [slot+128], tid;
        bar.arrive 1, 64;
        ret;
    consumer:
        bar.sync 1, 64;
        ld.shared.b32 %r0, [slot];
    """
    run(body, block=64)
    hazard("race", "ld.shared", without(body, "bar.sync 1, 64;"), block=64)
    hazard("deadlock", "bar.sync", without(body, "bar.arrive 1, 64;"), block=64)


TWO_COPIES = """
    cp.async.ca.shared.global [slot], [my0], 4;
    cp.async.commit_group;
    cp.async.ca.shared.global [slot+512], [my0], 4;
    cp.async.commit_group;
    cp.async.wait_group 1;
"""


def test_a_wait_covers_only_the_older_groups_of_its_own_thread():
    run(TWO_COPIES + "ld.shared.b32 %r0, [slot];", words())
    hazard("missing wait", "ld.shared", TWO_COPIES + "ld.shared.b32 %r0, [slot+512];", words())
    hazard("missing wait", "st.shared", TWO_COPIES + "st.shared.b32 [slot+512], 0;", words())
    hazard("race", "ld.shared", TWO_COPIES + "ld.shared.b32 %r0, [slot+4];", words())


GARBAGE = "@first st.shared.b16 [base], 7; bar.sync 0; ld.shared.b32 %r0, [base];\n"


@pytest.mark.parametrize(
    "use",
    [
        "st.global.b32 [my0], %r0;",
        "mul.f32 %r1, %r0, 0f00000000; st.global.b32 [my0], %r1;",
        "st.shared.b32 [slot+4], %r0; ld.shared.b32 %r1, [slot+4]; st.global.b32 [my0], %r1;",
        "shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1; st.global.b32 [my0], %r1;",
        "@first mov.b32 %r0, 0; st.global.b32 [my0], %r0;",
        "ld.shared.b8 %r1, [%r0];",
        "setp.eq.u32 %p0, %r0, 7; @%p0 ret;",
    ],
)
def test_memory_never_written_must_not_matter(use):
    hazard("uninitialised", use, GARBAGE + use, words(32))


@pytest.mark.parametrize(
    "discard",
    [
        "and.b32 %r1, %r0, 0xffff;",
        "mov.b32 {%h0, %h1}, %r0; cvt.u32.u16 %r1, %h0;",
        "setp.lt.u32 %p0, tid, 32; selp.b32 %r1, 7, %r0, %p0;",
        "mov.b32 %r1, %r0; @first mov.b32 %r1, 7; @!first mov.b32 %r1, 7;",
    ],
)
def test_memory_never_written_may_be_discarded(discard):
    out = words(32)
    run(f"{GARBAGE} {discard} st.global.b32 [my0], %r1;", out)
    assert (out == 7).all()


def test_a_fresh_region_must_be_written_first():
    scratch, out = words(), words(32)
    address = scratch.ctypes.data
    options = {"regions": [Region(address, scratch.nbytes, initialised=False)]}
    body = "st.global.b32 [arg0], 3; ld.global.b32 %r0, [arg0+0];\nst.global.b32 [my1], %r0;"
    run(body, address, out, **options)
    assert (out == 3).all()
    hazard("uninitialised", "[my1]", body.replace("+0", "+4"), address, out, **options)


@pytest.mark.parametrize("threads", [16, 32])
@pytest.mark.parametrize(
    "body",
    [
        "@%p0 bra skip;\nbar.sync 0;\nskip: st.shared.b32 [slot], tid; ret;",
        "again: @%p0 bra skip;\nbar.sync 0;\nskip: setp.gt.u32 %p1, tid, 64; @%p1 bra again;",
        "@%p0 bar.sync 0;",
        "@%p0 bra other;\nbar.sync 0;\nret;\nother: bar.sync 0;",
    ],
)
def test_divergent_barriers(body, threads):
    run(f"setp.lt.u32 %p0, tid, 64;\n{body}", block=64)
    hazard("divergent barrier", "bar.sync", f"setp.lt.u32 %p0, tid, {threads};\n{body}", block=64)


def test_threads_that_have_returned_are_not_waited_for():
    report = run("setp.ge.u32 %p0, tid, 40; @%p0 ret; bar.sync 0;", block=128)
    assert report.instructions["bar.sync"] == 2


def test_a_loop_whose_barrier_some_threads_leave_for_later_work():
    body = """setp.lt.u32 %p0, tid, 32;
    again: bar.sync 0;
    mov.pred %p1, %p0; setp.ne.u32 %p0, tid, tid; @%p1 bra again;
    st.shared.b32 [slot], tid;"""
    hazard("divergent barrier", "bar.sync", body, block=64)


@pytest.mark.parametrize("staying", [8, 32, 40])
@pytest.mark.parametrize(
    ("body", "early"),
    [
        ("@%p0 bra end; WORK end: ret;", 0),
        ("@%p0 bra end; WORK end:", 0),
        ("@%p0 bra far; WORK end: ret; far: bra end;", 0),
        ("bar.sync 0; @%p0 bra own; WORK bra end; own: st.global.b32 [my0], 5; end: ret;", 5),
        ("bra far; back: WORK end: ret; far: @%p0 bra end; bra back;", 0),
        ("mov.b32 %r1, 0; again: @%p0 bra end; WORK COUNT @%p1 bra again; end: ret;", 0),
        ("mov.b32 %r1, 0; again: bar.sync 1; @%p0 bra end; WORK COUNT @%p1 bra again; end:", 0),
    ],
)
def test_an_early_return_however_a_compiler_lays_it_out(body, early, staying):
    work = "st.shared.b32 [slot], 7; bar.sync 0; ld.shared.b32 %r0, [base]; bar.sync 0;"
    body = body.replace("WORK", work + "st.global.b32 [my0], %r0;")
    body = body.replace("COUNT", "add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 3;")
    out = np.zeros(96, np.int32)
    run(f"setp.ge.u32 %p0, tid, {staying}; {body}", out, block=96)
    assert out.tolist() == [7] * staying + [early] * (96 - staying)


def test_warp_instructions_need_their_lanes():
    load = "@!first ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [base];"
    assert hazard("divergent barrier", "ldmatrix", load).thread == 0
    hazard("divergent barrier", "shfl", "@!first shfl.sync.idx.b32 %r0, tid, 1, 31, -1;")
    run("@!first shfl.sync.idx.b32 %r0, tid, 1, 31, 0xfffffffe;")


def test_a_kernel_that_never_ends():
    assert "max_steps=500" in str(hazard("step limit", "bra", "again: bra again;", max_steps=500))
