"""`mma.sync`: a warp multiplies two matrices, whose *fragments* its 32 lanes hold.

The layouts are those of the PTX manual. Each matrix is cut into tiles of 8 lines, and a lane has
one register of each tile. A line is a row of A or a column of B, and 4 neighbouring lanes hold it.
So for `m16n8k16` with 16-bit elements, lane `4*g + t` has:

    A   a0 = A[g, 2t:2t+2]    a1 = A[g+8, 2t:2t+2]    a2 = A[g, 2t+8:2t+10]    a3 = A[g+8, ...]
    B   b0 = B[2t:2t+2, g]    b1 = B[2t+8:2t+10, g]
    C   c0 = C[g, 2t]         c1 = C[g, 2t+1]         c2 = C[g+8, 2t]          c3 = C[g+8, 2t+1]

sm_90's `wgmma` has the same fragments, but takes B, and maybe A, from shared memory.

Products are exact, and their sum is rounded once. The hardware truncates as it adds.
"""

import re

import numpy as np

from fxmlir.backends.simulator import formats
from fxmlir.backends.simulator.faults import Fault
from fxmlir.backends.simulator.formats import BITS, HOLDERS, Array
from fxmlir.backends.simulator.memory import WARP
from fxmlir.backends.simulator.syntax import Instruction, Operand
from fxmlir.backends.simulator.threads import Step, Threads, instruction, vector

_SHAPES = "m16n8k4 m16n8k8 m16n8k16 m16n8k32"
_SUMS = {"f16": "f32", "bf16": "f32", "tf32": "f32", "s8": "s32", "u8": "s32"}
_TF32_BITS = np.uint32(0xFFFFE000)  # a tensor core ignores the others
_LARGE = " ".join(f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16, 32))  # of `wgmma`
_DEPTH_BYTES = 32  # of each of those
_CHUNK = 16  # bytes
_LINES = 8
_LANES_IN_LINE = 4


def _values(data: Array, type_: str) -> Array:
    bits = data.view(HOLDERS[BITS[type_]])
    if type_ == "tf32":
        return formats.decode(bits & _TF32_BITS, "f32")
    return formats.decode(bits, type_)


def _fragments(threads: Threads, operand: Operand, type_: str) -> Array:
    """The values that each lane holds, in the order of its registers."""
    return _values(np.stack([threads.read_each(x, 32) for x in vector(operand)], 1), type_)


def _matrix(fragments: Array, lines: int, run: int) -> Array:
    """For each warp, its lines. A lane has `run` neighbouring elements of a line in each tile."""
    warps = len(fragments) // WARP
    tiles = fragments.reshape(warps, _LINES, _LANES_IN_LINE, -1, lines // _LINES, run)
    return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(warps, lines, -1)


def _accumulate(
    op: Instruction, threads: Threads, left: Array, right: Array, start: Array | None
) -> None:
    """Writes each warp's `start + left @ right.T` to the instruction's first operand."""
    sums = op.types[0]
    wide = np.int64 if sums == "s32" else np.float64
    total = left.astype(wide) @ right.astype(wide).transpose(0, 2, 1)
    warps, rows, _ = total.shape
    if start is not None:
        total += _matrix(start, rows, 2)
    if "satfinite" in op.modifiers:
        total = total.clip(-(2**31), 2**31 - 1)
    tiles = total.reshape(warps, rows // _LINES, _LINES, -1, _LANES_IN_LINE, 2)
    registers = tiles.transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps * WARP)
    for target, values in zip(vector(op.operands[0]), registers, strict=True):
        threads.write(target, formats.encode(values, sums))


def _run(type_: str) -> int:
    """How many elements a register holds."""
    return 32 // BITS[type_]


@instruction("mma", f"sync aligned row col satfinite {_SHAPES}")
def _multiply(op: Instruction) -> Step:
    shape = re.search(r"\.m(\d+)n8k(\d+)\.row\.col\.", op.text)
    if shape is None or len(op.types) != 4:
        raise op.unknown()
    _, a, b, c = op.operands
    rows, depth = map(int, shape.groups())
    sums, a_type, b_type, c_type = op.types
    is_known = _SUMS.get(a_type) == _SUMS.get(b_type) == sums == c_type
    run = _run(a_type)
    counts = [len(vector(x)) * WARP for x in op.operands]
    if not is_known or counts != [rows * 8, rows * depth // run, 8 * depth // run, rows * 8]:
        raise op.unknown()

    def step(threads: Threads) -> None:
        threads.require_whole_warps()
        left = _matrix(_fragments(threads, a, a_type), rows, run)
        right = _matrix(_fragments(threads, b, b_type), 8, run)
        _accumulate(op, threads, left, right, _fragments(threads, c, sums))

    return step


def _from_shared(
    threads: Threads, descriptor: Operand, lines: Array, type_: str, *, is_transposed: bool
) -> Array:
    """For each warp, these lines of a matrix in shared memory, over one instruction's depth.

    The descriptor has the matrix's address, two strides, and a width of 32, 64 or 128 bytes. Memory
    is in runs of that width, in groups of 8. A run goes along a line, or across lines if it is
    transposed. The 16-byte chunks of a run are *swizzled*, by an xor with higher address bits.
    """
    fields = threads.read_each(descriptor, 64)[::WARP, None, None]
    start, leading, stride = ((fields >> at & 0x3FFF).astype(np.int64) << 4 for at in (0, 16, 32))
    swizzle = int(fields[0, 0, 0]) >> 62
    if not swizzle or (fields >> 49 != swizzle << 13).any():
        raise Fault("the simulator does not know matrices with no swizzle, or with a base offset")
    width = 256 >> swizzle
    size = BITS[type_] // 8
    if is_transposed:
        across = size * lines[:, None, :: _CHUNK // size]
        run = np.arange(_DEPTH_BYTES // size)[:, None]
        offsets = across // width * leading + across % width
    else:
        run = lines[:, :, None]
        offsets = np.arange(0, _DEPTH_BYTES, _CHUNK)
    addresses = start + run // _LINES * stride + run % _LINES * width + offsets
    addresses ^= (addresses >> 7) % (width // _CHUNK) * _CHUNK
    readers = threads.active[::WARP].repeat(addresses[0].size)
    chunks = threads.shared.load(readers, addresses.ravel(), _CHUNK)
    values = _values(chunks, type_).reshape(*addresses.shape[:2], -1)
    return values.transpose(0, 2, 1) if is_transposed else values


@instruction("wgmma", f"mma_async fence commit_group wait_group sync aligned satfinite {_LARGE}")
def _multiply_in_warp_group(op: Instruction) -> Step:
    """Each of 4 warps takes 16 rows. It ends at once, so its fences and waits do nothing."""
    if "mma_async" not in op.modifiers:
        return Threads.require_whole_warps
    sums, a_type, b_type = op.types
    targets, a, b, adds, *flags = op.operands
    columns = len(vector(targets)) * 2
    shape = f"m64n{columns}k{8 * _DEPTH_BYTES // BITS[a_type]}"
    is_known = _SUMS.get(a_type) == _SUMS.get(b_type) == sums and shape in op.modifiers
    if not is_known or flags[:2] not in ([], [1, 1]):  # the signs of A and B
        raise op.unknown()
    *_, turns_a, turns_b = 0, 0, *flags[2:]

    def step(threads: Threads) -> None:
        threads.require_whole_warps()
        warps = threads.active[::WARP, None] // WARP
        if isinstance(a, list):
            left = _matrix(_fragments(threads, a, a_type), 16, _run(a_type))
        else:
            rows = warps % 4 * 16 + np.arange(16)
            left = _from_shared(threads, a, rows, a_type, is_transposed=bool(turns_a))
        right = _from_shared(
            threads, b, np.arange(columns)[None], b_type, is_transposed=bool(turns_b)
        )
        start = _fragments(threads, targets, sums) if threads.read(adds, 1).all() else None
        _accumulate(op, threads, left, right, start)

    return step


@instruction("fence", "proxy async shared")
def _fence(op: Instruction) -> Step:
    """Lets `wgmma` see earlier writes to shared memory, as it always does here."""
    return lambda threads: None
