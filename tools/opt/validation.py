"""What MLIR's verifier cannot see: attributes, and the unregistered native ops and calls.

Import writes these correctly, so only IR from a file is checked.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import attributes, errors, ops
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError, Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import assumptions, calls, names, native, program, tables, traits
from fxmlir.passes import manager

_EFFECTS = (native.RANDOM, native.ORDERED, native.UNKNOWN)
_DEFAULT_DTYPES = ("float16", "bfloat16", "float32", "float64")
# What `{torch = "..."}` may look up in torch.
_TORCH_CONSTANTS = (
    *("strided", "jagged", "_mkldnn"),
    *("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"),
    *("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
)
_MIXED_UP = (
    ("needs a value, not a tensor in memory", "fx.read gives a tensor's value"),
    ("needs a tensor in memory, not a value", "fx.materialize stores a value"),
)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, tuple) and all(isinstance(item, kind) for item in value)


def _symbols(value: Any) -> None:
    entries = value.values() if isinstance(value, dict) else [None]
    valid = all(isinstance(e, dict) and _is_list_of(tuple(e.values()), int) for e in entries)
    require(valid, "needs symbols like {n = {min = 0, max = 64, example = 8}}")
    names.check_symbols(value)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    require(value in choices, f"needs '{name}' to be one of {', '.join(choices)}")


def _module(op: ir.Operation) -> None:
    settings, defaults = program.Settings.read(op), program.Settings()
    for name in (field.name for field in dataclasses.fields(settings)):
        value, kind = getattr(settings, name), type(getattr(defaults, name))
        fits = _is_list_of(value, str) if kind is tuple else isinstance(value, kind)
        wanted = "list of strings" if kind is tuple else kind.__name__
        require(fits, f"needs 'fx.{name}' to be a {wanted}")
    for name in ("target", "numerics", "products"):
        _choice(f"fx.{name}", getattr(settings, name), manager.OPTIONS[name])
    _choice("fx.default_dtype", settings.default_dtype, _DEFAULT_DTYPES)
    for dtype in settings.autocast.values():
        _choice("fx.autocast", dtype, _DEFAULT_DTYPES)
    _symbols({name: x for name, x in settings.symbols.items() if name != tables.ROW_SIZE})


def _function(op: ir.Operation) -> None:
    if (facts := attributes.get(op, program.KERNEL)) is not None:
        whole = isinstance(facts, dict) and facts.keys() == {"numerics", "symbols"}
        require(whole, f"needs '{program.KERNEL}' to hold numerics and symbols")
        _choice("numerics", facts["numerics"], manager.OPTIONS["numerics"])
        _symbols(facts["symbols"])
        names.check_kernel_name(program.name_of(op))
        tables.verify_kernel(op)
        if kernel.SCHEDULED in op.attributes:
            kernel.verify_function(op)
        for child in () if kernel.SCHEDULED in op.attributes else ops.children(op)[:-1]:
            known = child.name in fx.CHECKS or child.name in fx.WRITES
            require(known, f"is a kernel, so it cannot hold '{child.name}'")
    for case in assumptions.read(op):
        valid = isinstance(case.node, str) and set(case.sizes.values()) <= {0, 1, assumptions.MORE}
        require(valid, f"needs '{assumptions.BREAKS_WHEN}' to give nodes, and sizes of 0, 1 or 2")
        names.check_symbols(case.sizes)
    require(program.name_of(op).isprintable(), "needs a name that can be printed")


def _native(op: ir.Operation) -> None:
    require(len(op.results) == 1, "needs one result; several are a tuple")
    named = native.leaves(tuple(native.arguments(op).values()))
    for constant in (leaf["torch"] for leaf in named if isinstance(leaf, dict) and "torch" in leaf):
        require(constant in _TORCH_CONSTANTS, f"has {constant!r:.80} for a layout or memory format")
    positions = [leaf.position for leaf in named if isinstance(leaf, OperandRef)]
    for key in (native.WRITES, native.ALIASES):
        listed = attributes.get(op, key, ())
        require(_is_list_of(listed, int), f"needs '{key}' to list positions of operands")
        positions += listed
    for position in positions:
        require(0 <= position < len(op.operands), f"has no operand {position}")
    for key in (native.NODE, native.MADE_FOR):
        require(isinstance(attributes.get(op, key, ""), str), f"needs '{key}' to be a string")
    passes = attributes.get(op, native.REWRITES, ())
    known = _is_list_of(passes, str) and set(passes) <= manager.PASSES.keys()
    require(known, f"needs '{native.REWRITES}' to list passes")
    _choice(native.EFFECT, attributes.get(op, native.EFFECT, native.ORDERED), _EFFECTS)


def check(module: ir.Operation) -> None:
    rules: dict[str, Callable[[ir.Operation], None]] = {
        "builtin.module": _module,
        "func.func": _function,
        program.CALL: calls.verify,
        tables.FOR_EACH: tables.verify_for_each,
    }
    for op in ops.walk(module):
        name = op.name
        try:
            if rule := _native if native.is_native(name) else rules.get(name):
                rule(op)
            names.check_symbols(names.symbols_of(op))
        except Exception as error:
            expected = isinstance(error, Unsupported | ValueError)
            problem = str(error) if expected else f"is malformed: {errors.describe(error)}"
            raise CompileError(
                f"'{name}' op {problem}", where=ops.source_line(op.location)
            ) from None


def check_compilable(module: ir.Operation) -> None:
    """Kernel form has raw offsets that nothing proves safe, so it is never run from a file."""
    functions = [*program.graphs(module), *program.kernels(module)]
    if functions and all(kernel.SCHEDULED in function.attributes for function in functions):
        raise CompileError(
            "this module has only kernel form, which can be checked but not run or emitted",
            where=ops.source_line(functions[0].location),
            note="give it the kernel that this was scheduled from, as in the dump of 'fuse'",
        )


def _takes_a_value(op: ir.Operation, position: int) -> bool:
    computes = traits.is_primitive(op.name) and op.name != "fx.read"
    return computes or op.name == "fx.materialize" or (op.name in fx.WRITES and position > 0)


def check_memory(module: ir.Operation) -> None:
    """What `fuse` relies on: values and tensors in memory meet only in reads and stores."""
    for function in program.graphs(module):
        for op in (op for child in ops.children(function) for op in ops.walk(child)):
            for position, operand in enumerate(op.operands):
                source = ops.producer(operand)
                is_value = source is not None and traits.is_primitive(source.name)
                if is_value != _takes_a_value(op, position):
                    problem, note = _MIXED_UP[is_value]
                    where = ops.source_line(op.location)
                    raise CompileError(f"'{op.name}' op {problem}", where=where, note=note)
