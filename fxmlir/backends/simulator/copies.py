"""`cp.async`: copies from global to shared memory that a thread starts, and later waits for.

    cp.async A;  commit_group;  cp.async B;  commit_group;  wait_group 1;

A has now arrived, and B may not have. Until the wait that covers a copy, any access to its bytes
is a fault. Other threads still need a barrier after that wait.
"""

import numpy as np

from fxmlir.backends.simulator.faults import Fault
from fxmlir.backends.simulator.syntax import Instruction, Register
from fxmlir.backends.simulator.threads import Step, Threads, instruction

_SIZES = {"ca": (4, 8, 16), "cg": (16,)}


def _start(op: Instruction) -> Step:
    """It reads so many bytes as its last operand says, and fills the rest with zeros."""
    target, source, size, *rest = op.operands
    length = rest[0] if rest else size
    is_allowed = any(cache in op.modifiers and size in sizes for cache, sizes in _SIZES.items())
    if not is_allowed or len(rest) > 1 or (isinstance(length, Register) and length.bits != 32):
        raise op.unknown()
    assert isinstance(size, int)

    def step(threads: Threads) -> None:
        lengths = threads.read_each(length, 32)
        reads = lengths == size
        if lengths[~reads].any():
            raise Fault("the simulator does not know copies that read a part of their bytes")
        data = np.zeros(len(reads), f"V{size}")
        if reads.any():
            addresses = threads.address(source)[reads]
            data[reads] = threads.global_memory.load(threads.active[reads], addresses, size)
        threads.shared.start_copy(threads.active, threads.address(target), data)

    return step


@instruction("cp", "async ca cg shared global commit_group wait_group wait_all")
def _copy(op: Instruction) -> Step:
    def commit(threads: Threads) -> None:
        threads.shared.commit_copies(threads.active)

    def wait(threads: Threads) -> None:
        if "wait_all" in op.modifiers:
            commit(threads)
        pending = int(threads.read(op.operands[0], 32)[0]) if op.operands else 0
        threads.shared.wait_for_copies(threads.active, pending)

    if "async" not in op.modifiers:
        raise op.unknown()
    if "commit_group" in op.modifiers:
        return commit
    return _start(op) if "global" in op.modifiers else wait
