"""Writes an op as the ops that eager runs for it, where those can be fused and it cannot.

    _foreach_add_([a, b], [c, d])   ->   a.add_(c);  b.add_(d)
    dropout(x, p)                   ->   x * (empty(bool).bernoulli_(1 - p) / (1 - p))

Eager takes a list in order, so a tensor may be in it twice. Dropout is split only on the CPU, since
a GPU's own kernel makes other draws than `bernoulli_` does.
"""

import functools
from typing import Any

import torch

from fxmlir import torch_internals
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.passes import decompose
from fxmlir.passes.decompose import policy
from fxmlir.passes.rewrite import building
from fxmlir.passes.rewrite.building import Rewriter

_LIST_OP = "aten._foreach_"
_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}
_DROPOUTS = ("aten.dropout.default", "aten.native_dropout.default")
_IN_PLACE: dict[str, Any] = {native.WRITES: [0], native.ALIASES: [0]}


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    for function in program.graphs(module):
        with Rewriter(function, "split-ops") as rewriter:
            for op, name in [(op, op.name) for op in ops.children(function)]:
                if name.startswith(_LIST_OP) and not policy.is_bypassed(name, settings):
                    _split_list(rewriter, op, settings)
                elif name in _DROPOUTS and not policy.is_bypassed(name, settings):
                    _split_dropout(rewriter, op, settings)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, ir.Value) and isinstance(types.type_of(argument), Tensor)


@functools.cache
def _overload(packet: str, are_tensors: tuple[bool, ...]) -> tuple[str, list[str]] | None:
    """The one that takes these tensors and numbers, with the names of its arguments."""
    found = getattr(torch.ops.aten, packet, None)
    for name in found.overloads() if found else ():
        declared = torch_internals.schema(op := getattr(found, name)).arguments
        kinds = tuple("Tensor" in str(argument.type) for argument in declared)
        fits = kinds[: len(are_tensors)] == are_tensors
        is_whole = all(argument.has_default_value() for argument in declared[len(are_tensors) :])
        if fits and is_whole and torch_internals.is_dispatched(op):
            return f"{packet}.{name}", [argument.name for argument in declared]
    return None


class _ListOp:
    """Its arguments, read once for all its tensors."""

    def __init__(self, op: ir.Operation) -> None:
        packet, overload = op.name.removeprefix(_LIST_OP).split(".")
        stem = packet.removesuffix("_")
        self.packet = packet.replace(stem, _RENAMED.get(stem, stem))
        self.operands = list(op.operands)
        given = native.arguments(op)
        self.is_plain = not native.leading(op, given) and "out" not in given
        self.options = {"dtype": given.pop("dtype")} if "dtype" in given else {}
        self.options |= _IN_PLACE if stem != packet else {}
        target = getattr(getattr(torch.ops.aten, f"_foreach_{packet}"), overload)
        declared = torch_internals.schema(target).arguments
        self.arguments = [given[a.name] for a in declared if a.name in given]

    def one(self, rewriter: Rewriter, at: int, type_: types.Type) -> ir.Value | None:
        chosen = (x[at] if isinstance(x, tuple) else x for x in self.arguments)
        args = [self.operands[x.position] if isinstance(x, OperandRef) else x for x in chosen]
        are_tensors = tuple(map(_is_tensor, args))
        found = _overload(self.packet, are_tensors) if self.is_plain else None
        if found is None:
            return None
        name, keys = found
        named = dict(zip(keys, args, strict=False)) | self.options
        first = [named.pop(keys[0])] if are_tensors[0] else []
        return rewriter.make(name, str(at), type_, first, **named)


def _split_list(rewriter: Rewriter, op: ir.Operation, settings: program.Settings) -> None:
    users, lists = (
        list(ops.users(op.result)),
        [x for x in native.arguments(op).values() if isinstance(x, tuple)],
    )
    writes = bool(native.written(op))
    is_whole = all(user.name == ("fx.after" if writes else native.GETITEM) for user in users)
    if not is_whole or len(set(map(len, lists))) != 1:
        return
    if writes:
        wanted = [
            (op, at, op.operands[x.position]) for at, x in enumerate(attributes.get(op, "self"))
        ]
    else:
        wanted = [(user, attributes.get(user, "arg1"), user.result) for user in users]
    list_op = _ListOp(op)
    made: list[ir.Value | None] = []
    for origin, at, like in wanted:
        with rewriter.in_place_of(origin), ir.InsertionPoint(op):
            made.append(list_op.one(rewriter, at, types.type_of(like)))
    found = [value.owner.operation for value in made if value is not None]
    if not found or len(found) < len(made) or not decompose.accepts(found[0], settings):
        for each in found:
            each.erase()
        return
    for (origin, _, _), each in zip(wanted, found, strict=True):
        if origin == op:
            rewriter.record(each)
        else:
            rewriter.replace(origin, each.result)
    for after in users if writes else ():
        after.result.replace_all_uses_with(after.operands[0])
        after.erase()
    op.erase()


def _split_dropout(rewriter: Rewriter, op: ir.Operation, settings: program.Settings) -> None:
    x, p = op.operands[0], attributes.get(op, "p")
    type_, has_mask = types.type_of(x), op.name == _DROPOUTS[1]
    users = list(ops.users(op.result)) if has_mask else [op]
    if not (isinstance(type_, Tensor) and type_.dtype.is_float and type_.layout is None):
        return
    is_training = attributes.get(op, "train") is not False and isinstance(p, float) and 0 < p < 1
    is_whole = not has_mask or all(user.name == native.GETITEM for user in users)
    if not (is_training and is_whole and (type_.device or settings.device) == "cpu"):
        return
    flags = Tensor(type_.shape, BOOL, device=type_.device)
    with rewriter.in_place_of(op):
        operands, size = building.size_arguments(type_.shape)
        room = rewriter.make(
            "empty.memory_format",
            "room",
            flags,
            operands,
            size=size,
            dtype=BOOL,
            device={"device": "cpu"},
        )
        draws: dict[str, Any] = {**_IN_PLACE, native.EFFECT: native.RANDOM}
        mask = rewriter.make("bernoulli_.float", "mask", flags, [room], p=1 - p, **draws)
        if has_mask:
            kept = rewriter.make("mul.Tensor", "kept", type_, [x, mask])
            result = rewriter.make("mul.Scalar", "scaled", type_, [kept], other=1 / (1 - p))
        else:
            ones = rewriter.make("_to_copy.default", "ones", type_, [mask], dtype=type_.dtype)
            noise = rewriter.make("div.Scalar", "noise", type_, [ones], other=1 - p)
            result = rewriter.make("mul.Tensor", "scaled", type_, [x, noise])
    rewriter.record(result.owner.operation)
    for user in users:
        is_mask = has_mask and attributes.get(user, "arg1") == 1
        if is_mask:
            user.result.replace_all_uses_with(mask)
            user.erase()
        else:
            rewriter.replace(user, result)
    if has_mask:
        op.erase()
