"""Instructions that move data: between registers, to and from memory, and across a warp."""

import numpy as np

from fxmlir.backends.simulator import formats, memory
from fxmlir.backends.simulator.faults import FailedAssert, Fault
from fxmlir.backends.simulator.formats import BITS, HOLDERS, INTEGERS, Array
from fxmlir.backends.simulator.memory import WARP
from fxmlir.backends.simulator.syntax import (
    PARAMETER_BYTES,
    Address,
    Instruction,
    Operand,
    Register,
)
from fxmlir.backends.simulator.threads import Step, Threads, instruction, vector

_SPACES = "global const shared local param"
_HINTS = "nc ca cg cs wb volatile L1::evict_first L1::evict_last"
_EVERY_LANE = 0xFFFFFFFF


def _gather(threads: Threads, sources: list[Operand], bits: int) -> Array:
    """A row for each thread, of the registers side by side."""
    return np.stack([threads.read_each(source, bits) for source in sources], 1)


def _scatter(threads: Threads, targets: list[Operand], rows: Array, type_: str) -> None:
    columns = rows.view(HOLDERS[BITS[type_]]).reshape(-1, len(targets)).T
    for target, column in zip(targets, columns, strict=True):
        threads.write(target, np.ascontiguousarray(column), type_)


@instruction("mov")
@instruction("cvta", "to global const local")  # their addresses are generic ones as they are
def _move(op: Instruction) -> Step:
    target, source = op.operands
    bits = BITS[op.types[0]]

    def copy(threads: Threads) -> None:
        threads.write(target, threads.read(source, bits))

    def pack(threads: Threads) -> None:
        parts = _gather(threads, vector(source), bits // len(vector(source)))
        threads.write(target, parts.view(HOLDERS[bits])[:, 0])

    def unpack(threads: Threads) -> None:
        part = f"b{bits // len(vector(target))}"
        _scatter(threads, vector(target), threads.read(source, bits), part)

    return unpack if isinstance(target, list) else pack if isinstance(source, list) else copy


def _space(
    op: Instruction, threads: Threads, addresses: Array
) -> memory.Global | memory.Local | memory.Shared:
    if "shared" in op.modifiers:
        return threads.shared
    is_generic = op.modifiers.isdisjoint(_SPACES.split())
    is_local = "local" in op.modifiers or (is_generic and memory.Local.holds(addresses))
    return threads.local if is_local else threads.global_memory


@instruction("ld st", f"{_SPACES} {_HINTS} v2 v4 v8")
def _access(op: Instruction) -> Step:
    data, place = op.operands if op.opcode == "ld" else op.operands[::-1]
    registers, (type_,) = vector(data), op.types
    size = len(registers) * BITS[type_] // 8

    def load(threads: Threads) -> None:
        at = threads.address(place)
        _scatter(threads, registers, _space(op, threads, at).load(threads.active, at, size), type_)

    def store(threads: Threads) -> None:
        at, rows = threads.address(place), _gather(threads, registers, BITS[type_])
        _space(op, threads, at).store(threads.active, at, rows.view(f"V{size}")[:, 0])

    def load_argument(threads: Threads) -> None:
        """Threads may choose between parameters by their addresses."""
        assert isinstance(place, Address)
        index, within = np.divmod(threads.read(place.base, 32), PARAMETER_BYTES)
        if within.any() or (index >= len(threads.arguments)).any():
            raise Fault("no parameter has this address")
        threads.write(data, threads.arguments[index].astype(HOLDERS[BITS[type_]]), type_)

    if "param" not in op.modifiers:
        return load if op.opcode == "ld" else store
    if not isinstance(place, Address) or place.offset or len(registers) > 1:
        raise op.unknown()
    if op.opcode == "ld" and not (isinstance(place.base, Register) and place.base.is_parameter):
        return load_argument
    target, source = (data, place.base) if op.opcode == "ld" else (place.base, data)
    return lambda threads: threads.write(target, threads.read(source, BITS[type_]), type_)


@instruction("ldmatrix stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared")
def _matrices(op: Instruction) -> Step:
    """Moves 8 x 8 matrices of 16-bit elements between shared memory and a warp's registers.

    Lane `8*m + r` has the address of row `r` of matrix `m`. Lane `4*r + c` has, in its register
    `m`, the elements `2*c` and `2*c + 1` of that row, or with `trans` of that column.
    """
    is_load = op.opcode == "ldmatrix"
    data, place = op.operands if is_load else op.operands[::-1]
    registers = vector(data)
    if op.types != ("b16",):
        raise op.unknown()
    lane, matrix, half = np.ogrid[:WARP, : len(registers), :2]
    row, column = lane // 4, lane % 4 * 2 + half
    row, column = (column, row) if "trans" in op.modifiers else (row, column)
    giver, column = np.broadcast_arrays(8 * matrix + row, column)

    def step(threads: Threads) -> None:
        threads.require_whole_warps()
        rows = threads.address(place).reshape(-1, WARP)[:, giver]
        if (rows % 16).any():
            raise Fault("a row of a matrix in shared memory is misaligned")
        at, owners = (rows + 2 * column).ravel(), threads.active.repeat(2 * len(registers))
        if is_load:
            _scatter(threads, registers, threads.shared.load(owners, at, 2), "b32")
        else:
            threads.shared.store(owners, at, _gather(threads, registers, 32).ravel().view("V2"))

    return step


def _require_every_lane(op: Instruction, threads: Threads) -> None:
    threads.require_whole_warps()
    if (threads.read(op.operands[-1], 32) != _EVERY_LANE).any():
        raise Fault("the simulator does not know masks that leave out lanes")


@instruction("shfl", "sync bfly idx up")
def _shuffle(op: Instruction) -> Step:
    target, source, which, limit, _ = op.operands
    if limit != (0 if "up" in op.modifiers else WARP - 1) or isinstance(target, list):
        raise op.unknown()

    def step(threads: Threads) -> None:
        _require_every_lane(op, threads)
        own, lane = np.arange(len(threads.active)), threads.read(which, 32) % WARP
        other = own ^ lane if "bfly" in op.modifiers else own - own % WARP + lane
        if "up" in op.modifiers:
            other = np.where(own % WARP < lane, own, own - lane)
        threads.write(target, threads.read_each(source, 32)[other])

    return step


_FOLDS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_FOLDS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@instruction("redux", " ".join(["sync", "NaN", *_FOLDS]))
def _reduce_warp(op: Instruction) -> Step:
    target, source, _ = op.operands
    (kind,), (type_,) = op.modifiers.intersection(_FOLDS), op.types
    if type_ not in INTEGERS and "NaN" not in op.modifiers:
        raise op.unknown()

    def step(threads: Threads) -> None:
        _require_every_lane(op, threads)
        warps = formats.decode(threads.read_each(source, 32), type_).reshape(-1, WARP)
        threads.write(target, formats.encode(_FOLDS[kind].reduce(warps, 1).repeat(WARP), type_))

    return step


@instruction("bar barrier", "sync warp aligned")
def _barrier(op: Instruction) -> Step:
    """`machine` brings all threads to a barrier of the block, before any passes it."""

    def of_warp(threads: Threads) -> None:
        _require_every_lane(op, threads)
        threads.shared.pass_warp_barrier(threads.active)
        threads.global_memory.pass_warp_barrier(threads.active)

    def of_block(threads: Threads) -> None:
        threads.require_whole_blocks()
        threads.shared.pass_block_barrier(threads.active)
        threads.global_memory.pass_block_barrier(threads.active)

    if "warp" in op.modifiers:
        return of_warp
    if op.operands != [0]:
        raise op.unknown()
    return of_block


@instruction("griddepcontrol", "wait launch_dependents")
def _dependent_launch(op: Instruction) -> Step:
    def step(threads: Threads) -> None:
        if "wait" in op.modifiers:
            threads.global_memory.wait_for_previous_kernel(threads.active)

    return step


@instruction("assertfail trap")
def _fail(op: Instruction) -> Step:
    def step(threads: Threads) -> None:
        if op.opcode == "trap":
            raise Fault("the kernel traps")
        raise FailedAssert(threads.global_memory.text(int(threads.read(op.operands[0], 64)[0])))

    return step
