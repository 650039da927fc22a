"""Makes mutation and aliasing explicit, so that later passes can treat values as values.

- A tensor that is used after a write to its storage is used through `fx.after`.
- A write whose old storage is never looked at again is marked private, and is then as good as pure.
- An op whose storage is written or returned is marked as needing storage of its own.
- A `reshape` or the like is marked if it matters whether it gives a view or a copy.
- Asserts and size queries that the types answer no longer hold on to their tensors.
"""

from collections import defaultdict
from collections.abc import Hashable

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import assumptions, native, program
from fxmlir.passes import sharing
from fxmlir.passes.aliasing import Aliasing

MARKS = (native.IDENTITY, native.PRIVATE, native.SHARING_MATTERS)
_SIZE_QUERIES = ("aten.sym_size.int", "aten.sym_numel.default")


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    for function in program.graphs(module):
        for op in ops.children(function):
            if op.name == "aten._assert_tensor_metadata.default" and _is_proved(op, settings):
                op.erase()
            elif op.name in _SIZE_QUERIES:
                _detach_size_query(op, settings)
        update(function)


def take_inputs_apart(function: ir.Operation, settings: program.Settings) -> None:
    if assume_inputs_apart(function, settings):
        update(function)


def assume_inputs_apart(function: ir.Operation, settings: program.Settings) -> bool:
    """Where several are written, and each write would otherwise have to wait for the one before.

    AOTAutograd has made one input of any that overlap. Elsewhere a call is checked for it, by nodes
    that only a fused graph has, so no rewrite may rely on this.

    Returns whether it has marked the graph so. Its versions then need an `update`.
    """
    if not settings.inputs_may_be_apart or assumptions.takes_inputs_apart(function):
        return False
    aliasing, body = Aliasing(function), ops.children(function)
    writers = {
        aliasing.root(x): op for op in body for x in native.written(op) if not aliasing.is_local(x)
    }
    is_opaque = any(
        op.name.startswith("py.") and native.aliased(op) and not native.is_pure(op) for op in body
    )
    is_opaque |= any(attributes.get(op, native.EFFECT) == native.UNKNOWN for op in body)
    overlaps = any(native.name_of(root) in settings.overlapping_inputs for root in writers)
    if len(writers) < 2 or is_opaque or overlaps:
        return False
    function.attributes[assumptions.INPUTS_ARE_APART] = ir.UnitAttr.get()
    if not settings.inputs_are_guarded:
        names = tuple(map(native.name_of, writers))
        case = assumptions.Case(native.node_of(next(iter(writers.values()))), written=names)
        assumptions.write(function, [*assumptions.read(function), case])
    return True


def drop_versions(function: ir.Operation) -> None:
    """Those that wait for the writes of native ops."""
    for op in (op for op in ops.children(function) if op.name == "fx.after"):
        write = ops.producer(op.operands[1])
        if not (write and write.name in fx.WRITES):
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()


def update(function: ir.Operation) -> None:
    """Works the marks and the versions out afresh, as a pass must that has changed native ops."""
    drop_versions(function)
    for op in ops.children(function):
        present = op.attributes
        for mark in MARKS:
            if mark in present:
                del present[mark]
    for op in sharing.sensitive_ops(function):
        op.attributes[native.SHARING_MATTERS] = ir.UnitAttr.get()
    _version_writes(function)


def _is_proved(op: ir.Operation, settings: program.Settings) -> bool:
    type_ = types.type_of(op.operands[0]) if len(op.operands) == 1 else None
    if not isinstance(type_, types.Tensor):
        return False
    device = type_.device or settings.device
    facts: dict[str, list[object]] = {
        "size": [type_.shape],
        "stride": [type_.strides],
        "dtype": [type_.dtype],
        "device": [{"device": device}, {"device": device.partition(":")[0]}],
        "layout": [{"torch": "strided"}],
    }
    claims = native.arguments(op).items()
    return all(claim is None or claim in facts.get(key, ()) for key, claim in claims)


def _detach_size_query(op: ir.Operation, settings: program.Settings) -> None:
    size = types.type_of(op.result)
    source = ops.producer(op.operands[0])
    if source is None or not native.is_pure(op) or not isinstance(size, types.SymInt):
        return
    if expr.symbols(size.value) <= settings.symbols.keys():
        with ir.InsertionPoint(op), native.label(op):
            op.result.replace_all_uses_with(ops.create("fx.size", [op.result.type]).result)
        op.erase()


def _version_writes(function: ir.Operation) -> None:
    aliasing, body = Aliasing(function), ops.children(function)
    exposed = aliasing.written | set(map(aliasing.storage, body[-1].operands))
    for op in body:
        results = op.results if native.is_native(op.name) else ()
        if any(aliasing.is_local(r) and aliasing.storage(r) in exposed for r in results):
            op.attributes[native.IDENTITY] = ir.UnitAttr.get()
    if not aliasing.written:
        return

    last_use = {value: at for at, op in enumerate(body) for value in op.operands}
    live: dict[Hashable, list[ir.Value]] = defaultdict(list)
    last_write: dict[Hashable, ir.Value] = {}
    # For a value: the last write that it has seen, and the value that stands for it since.
    current: dict[ir.Value, tuple[ir.Value | None, ir.Value]] = {}

    for at, op in enumerate(body[:-1]):
        written, writes = native.written(op), aliasing.writes(op)
        for position, value in enumerate(list(op.operands)):
            write = last_write.get(aliasing.storage(value))
            seen, version = current.get(value, (None, value))
            if write is not None and seen is not write:
                if not isinstance(types.type_of(value), types.SymInt):
                    with ir.InsertionPoint(op), ir.Location.unknown():
                        version = ops.create("fx.after", [value.type], [value, write]).result
                current[value] = (write, version)
            op.operands[position] = version

        if len(written) == 1 and _overwrites_all(op, written[0], aliasing):
            target, storage = written[0], aliasing.storage(written[0])
            live[storage] = [v for v in live[storage] if last_use.get(v, 0) > at and v != target]
            if not live[storage] and storage not in last_write:
                op.attributes[native.PRIVATE] = ir.UnitAttr.get()
                for use in list(target.uses):
                    if op.is_before_in_block(use.owner):
                        use.owner.operands[use.operand_number] = op.result
                last_use[op.result] = max(last_use.get(op.result, 0), last_use[target])
                writes = set()
            else:
                live[storage].append(target)
        for result in op.results:
            last_write.update(dict.fromkeys(writes, result))
            current[result] = (last_write.get(aliasing.storage(result)), result)
            live[aliasing.storage(result)].append(result)


def _overwrites_all(op: ir.Operation, target: ir.Value, aliasing: Aliasing) -> bool:
    """Whether it is an in-place op that returns its target, which spans a local storage."""
    type_, whole = types.type_of(target), types.type_of(aliasing.root(target))
    return (
        aliasing.is_local(target)
        and op.name.startswith("aten.")
        and attributes.get(op, native.ALIASES) == attributes.get(op, native.WRITES)
        and op.result.type == target.type
        and isinstance(type_, types.Tensor)
        and isinstance(whole, types.Tensor)
        and type_.is_dense
        and type_.numel == whole.numel
    )
