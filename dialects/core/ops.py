"""Defining, creating and walking ops of any dialect.

An op's hash changes with its operands, so a table that outlives a rewrite is keyed by values.
"""

import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fxmlir.dialects.core import attributes, errors
from fxmlir.dialects.core.bindings import ext, ir
from fxmlir.dialects.core.errors import Unsupported

NOTES: dict[str, str] = {}  # on each op of our dialects, for docs/dialects.md


def define(
    dialect: Any,
    name: str,
    operands: int,
    verify: Callable[[ir.Operation], None],
    *,
    traits: Sequence[Any] = (ext.Pure,),
    variadic: bool = False,
    result: bool = True,
    region: bool = False,
    variadic_results: bool = False,
) -> None:
    """Registers an op. `verify` raises to say what is wrong with one, and documents it."""
    NOTES[f"{dialect.DIALECT_NAMESPACE}.{name}"] = verify.__doc__ or ""

    def verify_invariants(op: ir.Operation) -> bool:
        try:
            verify(op)
        except KeyError as missing:
            problem = f"needs the attribute {missing}"
        except (Unsupported, ValueError, TypeError) as error:
            problem = str(error)
        except Exception as error:  # it must not unwind through MLIR's C++ frames
            problem = f"is malformed: {errors.describe(error)}"
        else:
            return True
        op.location.emit_error(f"'{op.name}' op {problem}")
        return False

    fields: dict[str, Any] = {f"operand{i}": ext.Operand[Any] for i in range(operands)}
    if variadic:
        fields["more"] = Sequence[ext.Operand[Any]]
    if variadic_results:
        fields["outputs"] = Sequence[ext.Result[Any]]
    elif result:
        fields["output"] = ext.Result[Any]
    if region:
        fields["body"] = ext.Region
    namespace = {"__annotations__": fields, "verify_invariants": staticmethod(verify_invariants)}
    options = {"name": name, "traits": list(traits)}
    types.new_class(
        f"{name.title()}Op", (dialect.Operation,), options, lambda body: body.update(namespace)
    )


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Unsupported(problem)


def create(
    name: str,
    results: Sequence[ir.Type] = (),
    operands: Sequence[ir.Value] = (),
    attrs: Mapping[str, Any] | None = None,
    regions: int = 0,
) -> ir.Operation:
    """Creates an op at the current insertion point and location."""
    encoded = {key: attributes.encode(value) for key, value in attrs.items()} if attrs else None
    return ir.Operation.create(name, results, operands, encoded, regions=regions).operation


def create_function(
    name: str, inputs: Sequence[ir.Type], locations: Sequence[ir.Location] | None = None
) -> ir.Operation:
    """A function with an empty body, to be ended by `finish_function`."""
    signature = ir.TypeAttr.get(ir.FunctionType.get(inputs, []))
    function = create("func.func", attrs={"sym_name": name, "function_type": signature}, regions=1)
    function.regions[0].blocks.append(*inputs, arg_locs=locations)
    return function


def finish_function(function: ir.Operation, results: Sequence[ir.Value]) -> None:
    block = body(function)
    with ir.InsertionPoint(block):
        create("func.return", operands=results)
    signature = ir.FunctionType.get([a.type for a in block.arguments], [r.type for r in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def body(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def children(op: ir.Operation) -> list[ir.Operation]:
    """The ops in its body, as a list that stays valid while they are changed."""
    return [child.operation for child in body(op).operations]


def walk(op: ir.Operation) -> Iterator[ir.Operation]:
    """An op, and all that are nested in it."""
    yield op
    for block in (block for region in op.regions for block in region.blocks):
        for child in block.operations:
            yield from walk(child.operation)


def producer(value: ir.Value, name: str | None = None) -> ir.Operation | None:
    """The op that defines a value, if there is one and it has this name."""
    owner = value.owner
    if isinstance(owner, ir.Block):
        return None
    op = owner.operation
    return op if name is None or op.name == name else None


def users(value: ir.Value) -> Iterator[ir.Operation]:
    return (use.owner.operation for use in value.uses)


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def erase_unused(found: Sequence[ir.Operation], is_pure: Callable[[ir.Operation], bool]) -> None:
    """Of ops in program order. It goes backwards, so that a whole unused chain is erased."""
    for op in reversed(found):
        if is_pure(op) and not any(map(is_used, op.results)):
            op.erase()


def node_name(location: ir.Location) -> str | None:
    """The name of the FX node that an op at this location came from."""
    return str(location.name_str) if isinstance(location, ir.NameLoc) else None


def source_line(location: ir.Location) -> str | None:
    """`file:line` of the innermost frame, and `:column` if it has one, as Python's do not."""
    while isinstance(location, ir.NameLoc | ir.CallSiteLoc):
        location = location.child_loc if isinstance(location, ir.NameLoc) else location.callee
    if isinstance(location, ir.FileLineColLoc):
        column = f":{location.start_col}" if location.start_col else ""
        return f"{location.filename}:{location.start_line}{column}"
    return None


def to_text(op: ir.Operation, *, locations: bool) -> str:
    text: str = op.get_asm(
        enable_debug_info=locations,
        use_name_loc_as_prefix=locations,
        use_local_scope=not locations,
        assume_verified=True,
    )
    return text
