"""The PTX simulator, on hand-written kernels: what it computes, and each fault that it reports."""

import ctypes
import ctypes.util
import math

import numpy as np
import pytest
import torch
from harness import build

from fxmlir.backends.simulator import formats, memory
from fxmlir.backends.simulator.faults import Fault
from fxmlir.backends.simulator.machine import Kernel
from fxmlir.backends.triton import driver, internals

THREADS = 64
# `%x` is the thread's own word of the input, `%in`, `%out` and `%mine` are that word's addresses in
# the input, the output and shared memory, and `%y` is stored at the end.
FRAME = """
.extern .shared .align 16 .b8 smem[];
.func (.param .b32 result) twice(.param .b32 value)
{
    .reg .b32 %r;
    ld.param.b32 %r, [value];  add.s32 %r, %r, %r;  st.param.b32 [result], %r;  ret;
}
.func (.param .align 16 .b8 pair[16]) around(.param .b32 middle)
{
    .reg .b32 %r<2>;
    ld.param.b32 %r0, [middle];  sub.s32 %r1, %r0, 1;  add.s32 %r0, %r0, 1;
    st.param.b32 [pair], %r1;  st.param.b32 [pair+8], %r0;  ret;
}
.visible .entry planted(.param .u64 first, .param .u64 second)
.reqntid 64
{
    .reg .pred %p<2>;  .reg .b16 %h<2>;  .reg .b32 %r<4>, %t, %x, %y, %mine;
    .reg .b64 %in, %out, %d<2>;
    mov.u32 %t, %tid.x;  shl.b32 %mine, %t, 2;
    ld.param.b64 %in, [first];  mad.wide.u32 %in, %t, 4, %in;
    ld.param.b64 %out, [second];  mad.wide.u32 %out, %t, 4, %out;
    ld.global.b32 %x, [%in];  mov.b32 %y, %x;
    BODY
    st.global.b32 [%out], %y;
    ret;
}
"""


def run(body, blocks=1, overlaps=False, **of_result):
    given, result = np.arange(100, 100 + THREADS, dtype=np.uint32), np.zeros(THREADS, np.uint32)
    tensors = [
        memory.Region("given", given.ctypes.data, given.nbytes, is_writable=False),
        memory.Region("result", result.ctypes.data, result.nbytes, is_writable=True, **of_result),
    ]
    addresses = [memory.device_address(i, tensor) for i, tensor in enumerate(tensors)]
    kernel = Kernel(FRAME.replace("BODY", body))
    kernel.launch(blocks, addresses, tensors, 4 * THREADS, overlaps=overlaps)
    return result.tolist()


WRITE = "st.shared.b32 [%mine], %x;"
BLOCK, WARP = "bar.sync 0;", "bar.warp.sync -1;"
NEIGHBOUR = "xor.b32 %r0, %mine, 4;  ld.shared.b32 %y, [%r0];"
OTHER_WARP = "xor.b32 %r0, %mine, 128;  ld.shared.b32 %y, [%r0];"
STORE = "st.global.b32 [%out], %x;"
# The last store of a kernel overwrites what these read.
GLOBAL_NEIGHBOUR = "xor.b64 %d0, %out, 4;  ld.global.b32 %y, [%d0];"
GLOBAL_OTHER_WARP = (
    "ld.param.b64 %d0, [second];  xor.b32 %r0, %t, 32;  mad.wide.u32 %d0, %r0, 4, %d0;"
    "ld.global.b32 %y, [%d0];"
)
FIRST_WARP = "setp.lt.s32 %p0, %t, 32;"
ALL_TO_ONE_PLACE = "ld.param.b64 %d0, [second];  st.global.b32 [%d0], %x;"
COPY = "cp.async.ca.shared.global [%mine], [%in], 4;"
COMMIT = "cp.async.commit_group;"
READ = "ld.shared.b32 %y, [%mine];"

FAULTS = {
    "a copy that is not waited for": (COPY + COMMIT + BLOCK + READ, "before the wait for its copy"),
    "a copy in a group that may be pending": (
        f"{COPY} {COMMIT} cp.async.wait_group 1; {READ}",
        "before the wait for its copy",
    ),
    "a copy in no group": (f"{COPY} cp.async.wait_group 0; {READ}", "before the wait for its copy"),
    "another warp's copy with no barrier after its wait": (
        f"{COPY} {COMMIT} {BLOCK} cp.async.wait_group 0; {OTHER_WARP}",
        "race: thread 0 reads byte 128",
    ),
    "a copy over what is still read": (WRITE + BLOCK + OTHER_WARP + COPY, "since a read"),
    "a copy from past the end": (COPY.replace("%in", "%in+4"), "outside given"),
    "the tensor cores of sm_100": ("tcgen05.fence::before_thread_sync;", "does not know .*tcgen05"),
    "past the end": ("ld.global.b32 %y, [%in+4];", "offset 256 are outside given, of 256 bytes"),
    "before the start": ("st.global.b32 [%out+-4], %x;", "offset -4 are outside result"),
    "a null pointer": ("mov.b64 %d0, 0;  ld.global.b32 %y, [%d0];", "outside every tensor"),
    "misaligned": (
        "setp.eq.s32 %p0, %t, 1;  @%p0 ld.global.v2.b32 {%y, %r0}, [%in];",
        "8 bytes at offset 4 of given are misaligned, in `@%p0 ld.global.v2",
    ),
    "past the parameters": ("mov.b32 %r0, 16;  ld.param.b64 %d0, [%r0];", "no parameter has"),
    "a write to an input": ("st.global.b32 [%in], %x;", "given is written"),
    "outside shared memory": ("st.shared.b32 [%mine+4], %x;", "outside shared memory"),
    "misaligned shared memory": ("st.shared.b16 [%mine+1], %h0;", "shared memory are misaligned"),
    "never written": (
        f"setp.ne.s32 %p0, %t, 9;  @%p0 {WRITE} {BLOCK} {NEIGHBOUR}",
        "thread 8 reads byte 36 of shared memory, which was never written",
    ),
    "half written": (
        "st.shared.b16 [%mine], %h0;  ld.shared.b32 %y, [%mine];",
        "reads byte 2 of shared memory, which was never written",
    ),
    "read after write": (WRITE + OTHER_WARP, "race: thread 0 reads byte 128 .* since a write"),
    "read after write in a warp": (WRITE + NEIGHBOUR, "race: thread 0 reads byte 4"),
    "a warp's barrier between warps": (WRITE + WARP + OTHER_WARP, "race: thread 0 reads byte 128"),
    "write after read": (WRITE + BLOCK + OTHER_WARP + WRITE, "race: .* writes .* since a read"),
    "write after many reads": (
        f"{WRITE} {BLOCK} ld.shared.b32 %y, [smem+252];  {WRITE}",
        "race: thread 63 writes byte 252 .* since a read",
    ),
    "write after write": (
        f"{WRITE} xor.b32 %r0, %mine, 128;  st.shared.b32 [%r0], %x;",
        "race: .* writes .* since a write",
    ),
    "writes at once": ("st.shared.b32 [smem], %x;", "race: .* writes byte 0 .* since a write"),
    "a global write after a read": (GLOBAL_OTHER_WARP, "race at .* of result: two warps"),
    "a global read after a write": (
        STORE + GLOBAL_OTHER_WARP + BLOCK,
        r"two warps .* in `st.global.b32 \[%out\], %x` and `ld.global.b32 %y, \[%d0\]`",
    ),
    "a global write after a read in a warp": (GLOBAL_NEIGHBOUR, "two threads of a warp"),
    "a warp's barrier between global accesses": (GLOBAL_OTHER_WARP + WARP, "two warps"),
    "global writes at once": (ALL_TO_ONE_PLACE + BLOCK, "race at offset 0 of result"),
    "a barrier that one warp skips": (
        f"{WRITE} {FIRST_WARP} @%p0 {BLOCK} {OTHER_WARP}",
        "only a part of a block",
    ),
    "a barrier that one warp leaves before": (
        f"{WRITE} {FIRST_WARP} @%p0 ret;  {BLOCK} {OTHER_WARP}",
        "only a part of a block",
    ),
    "half a warp": (
        "setp.lt.s32 %p0, %t, 16;  @%p0 shfl.sync.bfly.b32 %y, %x, 1, 31, -1;",
        "only a part of a warp",
    ),
    "an unknown instruction": ("ret;  brev.b32 %y, %x;", "does not know .*`brev.b32 %y, %x`"),
    "an unknown modifier": ("cvt.rna.tf32.f32 %y, %x;", "does not know .*`cvt.rna"),
    "an unknown register": ("mov.u32 %y, %clock;", "does not know .*%clock"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_reports(name):
    body, message = FAULTS[name]
    with pytest.raises(Fault, match=message):
        run(body)


def test_reports_an_access_before_the_wait_for_the_previous_kernel():
    with pytest.raises(Fault, match="given is used before the wait"):
        run("griddepcontrol.wait;", overlaps=True)


def test_each_thread_must_wait_for_the_previous_kernel():
    def launch(wait):
        ptx = FRAME.replace("BODY", "").replace("ld.global", f"{wait} ld.global")
        x = np.zeros(THREADS, np.uint32)
        tensor = memory.Region("x", x.ctypes.data, x.nbytes, is_writable=True)
        Kernel(ptx).launch(1, [memory.device_address(0, tensor)] * 2, [tensor], 0, overlaps=True)

    launch("griddepcontrol.wait;")
    with pytest.raises(Fault, match="x is used before the wait"):
        launch("setp.ne.s32 %p0, %t, 40;  @%p0 griddepcontrol.wait;")


@pytest.mark.parametrize("blocks", [2, 257])  # which do and do not all run together
def test_no_barrier_orders_two_blocks(blocks):
    ends = f"mov.u32 %r0, %ctaid.x;  rem.u32 %r0, %r0, {blocks - 1};  setp.ne.s32 %p0, %r0, 0;"
    with pytest.raises(Fault, match="two blocks"):
        run(f"{ends} @%p0 ret;  ld.global.b32 %y, [%out];  {BLOCK}", blocks)


def test_a_barrier_orders_only_the_blocks_that_pass_it():
    first_block = "mov.u32 %r0, %ctaid.x;  setp.eq.s32 %p0, %r0, 0;"
    with pytest.raises(Fault, match="race: thread 0 reads byte 128"):
        run(f"{WRITE} {first_block} @%p0 {BLOCK} {OTHER_WARP}", blocks=2)


def test_the_duplicates_of_a_scatter_are_no_race():
    assert run(f"{ALL_TO_ONE_PLACE} ret;", any_store_may_win=True)[0] in range(100, 100 + THREADS)
    with pytest.raises(Fault, match="two warps"):
        run(GLOBAL_OTHER_WARP, any_store_may_win=True)


CALL = "{ .param .b32 a, b;  st.param.b32 [a], %y;  call (b), twice, (a);  ld.param.b32 %y, [b]; }"
PROGRAMS = {
    "a copy before the latest group": (
        f"{COPY} {COMMIT} {COMMIT} cp.async.wait_group 1; {BLOCK} {OTHER_WARP}",
        lambda t: 100 + (t ^ 32),
    ),
    "a copy that reads nothing gives zeros": (
        f"and.b32 %r0, %t, 4;  cp.async.ca.shared.global [%mine], [%in], 4, %r0;"
        f"cp.async.wait_all; {READ}",
        lambda t: 100 + t if t & 4 else 0,
    ),
    "across a barrier": (WRITE + BLOCK + OTHER_WARP + BLOCK + WRITE, lambda t: 100 + (t ^ 32)),
    "across a warp's barrier": (WRITE + WARP + NEIGHBOUR + WARP + WRITE, lambda t: 100 + (t ^ 1)),
    "global memory across a barrier": (
        STORE + BLOCK + GLOBAL_OTHER_WARP + BLOCK,
        lambda t: 100 + (t ^ 32),
    ),
    "global memory across a warp's barrier": (
        STORE + WARP + GLOBAL_NEIGHBOUR + WARP,
        lambda t: 100 + (t ^ 1),
    ),
    "equal writes": (f"st.shared.b32 [smem], 7; {BLOCK} ld.shared.b32 %y, [smem];", lambda t: 7),
    "a loop that threads leave one by one": (
        "mov.b32 %r0, 0;  mov.b32 %r1, 3;  again: add.s32 %y, %y, %r1;  add.s32 %r0, %r0, 1;"
        "setp.le.s32 %p0, %r0, %t;  @%p0 bra again;  shfl.sync.bfly.b32 %y, %y, 31, 31, -1;",
        lambda t: 103 + 4 * (t ^ 31),
    ),
    "calls from two places": (
        f"setp.lt.s32 %p0, %t, 5;  @%p0 bra later;  {CALL} later: {CALL}",
        lambda t: (100 + t) * (2 if t < 5 else 4),
    ),
    "a struct as a result": (
        "{ .param .b32 a;  .param .align 16 .b8 b[16];  st.param.b32 [a], %y;"
        "call (b), around, (a);  ld.param.b32 %r0, [b];  ld.param.b32 %r1, [b+8]; }"
        "mad.lo.s32 %y, %r0, 1000, %r1;",
        lambda t: 1000 * (99 + t) + 101 + t,
    ),
    "a choice between parameters": (
        "st.global.b32 [%out], %t;  mov.b32 %r0, first;  mov.b32 %r1, second;"
        "setp.lt.s32 %p0, %t, 5;  selp.b32 %r0, %r0, %r1, %p0;  ld.param.b64 %d0, [%r0];"
        "mad.wide.u32 %d0, %t, 4, %d0;  ld.global.b32 %y, [%d0];",
        lambda t: 100 + t if t < 5 else t,
    ),
    "a transposed matrix": (
        f"{WRITE} {BLOCK} and.b32 %r0, %t, 7;  shl.b32 %r0, %r0, 4;"
        "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%y}, [%r0];",
        lambda t: 0 if t & 4 else (first := 100 + t % 4 * 8 + t % 32 // 8) | first + 4 << 16,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_runs(name):
    body, expected = PROGRAMS[name]
    assert run(body) == list(map(expected, range(THREADS)))


def element(name, i, lane, run):
    """The row and the column of a lane's element `i`, by the PTX manual's formulas for m16n8."""
    group, thread = divmod(lane, 4)
    register, within = divmod(i, run)
    if name == "a":
        return group + 8 * (register % 2), run * thread + within + 4 * run * (register // 2)
    if name == "b":
        return run * thread + within + 4 * run * register, group
    return group + 8 * (i // 2), 2 * thread + i % 2


@pytest.mark.parametrize(
    ("form", "dtype", "sums"),
    [
        ("k16.row.col.f32.bf16.bf16.f32", torch.bfloat16, torch.float32),
        ("k16.row.col.f32.f16.f16.f32", torch.float16, torch.float32),
        ("k8.row.col.f32.tf32.tf32.f32", torch.float32, torch.float32),
        ("k32.row.col.s32.s8.s8.s32", torch.int8, torch.int32),
    ],
)
def test_mma_has_the_manuals_fragments(form, dtype, sums):
    run = 4 // dtype.itemsize
    shapes = {"a": (16, 8 * run), "b": (8 * run, 8), "c": (16, 8)}
    given = {name: torch.randint(-9, 10, (2, *shape)) for name, shape in shapes.items()}

    def fragments(name, matrices, count, held_as):
        places = (
            (t // 32, *element(name, i, t % 32, run)) for t in range(64) for i in range(count)
        )
        return (
            torch.stack([matrices[at] for at in places]).view(64, -1).to(held_as).view(torch.int32)
        )

    parts = ("a", 4 * run, dtype), ("b", 2 * run, dtype), ("c", 4, sums)
    words = torch.cat([fragments(name, given[name], *rest) for name, *rest in parts], 1)
    loads = "".join(f"ld.global.b32 %v{i}, [%d0+{4 * i}];" for i in range(10))
    stores = "".join(f"st.global.b32 [%d0+{4 * i}], %v{i};" for i in range(6, 10))
    total = "{%v6, %v7, %v8, %v9}"
    body = f"""
        .reg .b32 %v<10>;  ld.param.b64 %d0, [first];  mad.wide.u32 %d0, %t, 40, %d0;  {loads}
        mma.sync.aligned.m16n8{form} {total}, {{%v0, %v1, %v2, %v3}}, {{%v4, %v5}}, {total};
        {stores} ret;"""
    tensor = memory.Region("words", words.data_ptr(), words.nbytes, is_writable=True)
    kernel = Kernel(FRAME.replace("ld.global.b32 %x, [%in];", "").replace("BODY", body))
    kernel.launch(1, [memory.device_address(0, tensor)] * 2, [tensor], 0)
    assert torch.equal(words[:, 6:], fragments("c", given["a"] @ given["b"] + given["c"], 4, sums))


# By the PTX manual. 0f3F800000 is 1, 0f33800000 is 2**-24, and 0f00000001 is the least subnormal.
RESULTS = {
    "add.rn.f32 %y, 0f3F800000, 0f33800000;": 0x3F800000,
    "add.rp.f32 %y, 0f3F800000, 0f00000001;": 0x3F800001,
    "sub.rz.f32 %y, 0f3F800000, 0f00000001;": 0x3F7FFFFF,
    "mul.rz.f32 %y, 0f7F7FFFFF, 0f40000000;": 0x7F7FFFFF,
    "fma.rn.f32 %y, 0f3F800800, 0f3F800800, 0f00000001;": 0x3F801001,  # just past a tie
    "fma.rm.f32 %y, 0f3F800000, 0fBF800000, 0f80000001;": 0xBF800001,
    "mul.ftz.f32 %y, 0f80800000, 0f3F000000;": 0x80000000,
    "min.f32 %y, 0f00000000, 0f80000000;": 0x80000000,
    "max.f32 %y, 0f7FC00000, 0f3F800000;": 0x3F800000,
    **{  # so that the threads of a butterfly agree on a NaN, and storing it is no race
        f"{op}.f32 %r0, 0f7FC00000, 0fFFC00001;  {op}.f32 %r1, 0fFFC00001, 0f7FC00000;"
        "xor.b32 %y, %r0, %r1;": 0
        for op in ("add", "mul", "min.NaN", "max.NaN")
    },
    "min.relu.s32 %y, -3, 5;": 0,
    "min.relu.s32 %y, 3, 5;": 3,
    "cvt.rzi.s32.f32 %y, 0f7F800000;": 0x7FFFFFFF,
    "cvt.rzi.s32.f32 %y, 0f7FC00000;": 0,
    "cvt.rni.s32.f32 %y, 0f40200000;": 2,
    "cvt.rn.f32.s64 %y, 0x1000001000000001;": 0x5D800001,  # which rounds down if it rounds twice
    "cvt.rn.bf16x2.f32 %y, 0f3F808000, 0f3F818000;": 0x3F803F82,
    "cvt.rz.bf16x2.f32 %y, 0fBF80FFFF, 0f7F7FFFFF;": 0xBF807F7F,
    "cvt.rn.satfinite.e4m3x2.f32 %h0, 0f7F800000, 0fBF880000;  cvt.u32.u16 %y, %h0;": 0x7EB8,
    "mov.b16 %h0, 0x4000;  sub.rn.f32.bf16 %y, %h0, 0f3F800000;": 0x3F800000,
    "cvt.s32.s8 %y, 0x80;": 0xFFFFFF80,
    "shr.s32 %y, -8, 99;": 0xFFFFFFFF,
    "shl.b32 %y, 1, 32;": 0,
    "shf.l.wrap.b32 %y, 0x80000000, 1, 33;": 3,
    "div.s32 %y, -7, 2;": 0xFFFFFFFD,
    "mul.hi.s64 %d0, -3, 0x7000000000000000;  cvt.u32.u64 %y, %d0;": 0xFFFFFFFE,
    "mul.hi.u64 %d0, -1, -1;  cvt.u32.u64 %y, %d0;": 0xFFFFFFFE,
    "sub.cc.u32 %r0, 1, 2;  subc.u32 %y, 5, 1;": 3,
    "bfe.s32 %y, 0x00000F00, 8, 4;": 0xFFFFFFFF,
    "bfe.u32 %y, 0x80000000, 28, 8;": 8,
    "bfi.b32 %y, 0xFF, 0x1000, 4, 4;": 0x10F0,
    "prmt.b32 %y, 0x00008001, 0x00000005, 0x4910;": 0x05FF8001,
    "lop3.b32 %y, 0xF0, 0xCC, 0xAA, 0x96;": 0x96,
    "clz.b64 %y, 0x100000000;": 31,
}


@pytest.mark.parametrize("text", RESULTS)
def test_instruction(text):
    assert run(text) == [RESULTS[text]] * THREADS


def test_float64_fma_equals_the_c_librarys():
    prototype = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)
    fma = np.vectorize(prototype(("fma", ctypes.CDLL(ctypes.util.find_library("m")))), "d")
    random, count = np.random.default_rng(0), 20_000
    edges = [0.0, -0.0, math.inf, -math.inf, math.nan, 5e-324, 1.7e308, -1.7e308, 1.0]
    with np.errstate(all="ignore"):
        scales = random.choice([1, 1e-8, 1e-160, 1e-300, 1e154, 1e300], (3, count))
        a, b, c = random.normal(size=(3, count)) * scales
        c[::2] = -(a * b)[::2]  # which leaves the product's rounding error
        a, b, c = np.concatenate([[a, b, c], np.reshape(np.meshgrid(*[edges] * 3), (3, -1))], 1)
        got, want = formats.fma64(a, b, c, "rn"), fma(a, b, c)
    assert ((got.view(np.int64) == want.view(np.int64)) | (got != got) & (want != want)).all()


def with_ptx_changed(monkeypatch, old, new):
    compile_for = internals.compile_for

    def planting(*args, **kwargs):
        compiled = compile_for(*args, **kwargs)
        assert old in compiled.asm["ptx"]
        compiled.asm["ptx"] = compiled.asm["ptx"].replace(old, new)
        return compiled

    monkeypatch.setattr(internals, "compile_for", planting)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bar.sync", "// bar.sync", "a race"),
        (", 2001", ", 2002", "outside out0"),
        ("griddepcontrol.wait", "// griddepcontrol.wait", "in0 is used before the wait"),
    ],
)
def test_a_fault_planted_in_a_real_kernel_is_reported(old, new, message, monkeypatch):
    with_ptx_changed(monkeypatch, old, new)
    x = torch.randn(3, 2001)
    with pytest.raises(Fault, match=message):
        build(lambda x: (x * len(old)).softmax(-1), (x,), "simulate")(x)  # each a new kernel


def test_a_barrier_missing_from_an_update_in_place_is_reported(monkeypatch):
    with_ptx_changed(monkeypatch, "bar.sync", "// bar.sync")
    x = torch.randn(())  # which every thread loads, and one stores
    with pytest.raises(Fault, match="a race at offset 0 of inout0"):
        build(lambda x: x.mul_(1.0625), (x,), "simulate")(x)


@pytest.mark.parametrize(("setting", "overlaps"), [("0", False), ("1", True)])
def test_the_environment_turns_dependent_launch_off(setting, overlaps, monkeypatch):
    launches, launch = [], Kernel.launch

    def record(kernel, *args, overlaps):
        waits = any(op.opcode == "griddepcontrol" for op in kernel.module.code)
        launches.append((waits, overlaps))
        launch(kernel, *args, overlaps=overlaps)

    monkeypatch.setattr(Kernel, "launch", record)
    monkeypatch.setenv("FXMLIR_PDL", setting)
    x = torch.randn(8)
    fast = build(lambda x: x * (3.125 + overlaps), (x,), "simulate")  # each a new kernel
    monkeypatch.setenv("FXMLIR_PDL", "1")  # a launch follows the code that was compiled
    assert torch.equal(fast(x), x * (3.125 + overlaps))
    assert launches == [(overlaps, overlaps)]


def test_arguments_that_the_ptx_does_not_declare_are_reported(monkeypatch):
    monkeypatch.setattr(driver, "_HIDDEN_PARAMETERS", 1)
    x = torch.randn(8)
    with pytest.raises(Fault, match="takes 4 arguments, not 3"):
        build(lambda x: x + 1, (x,), "simulate")(x)
