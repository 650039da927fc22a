"""Finds the calls for which a graph's types do not hold, and records them on its function."""

from collections.abc import Iterator

import torch

from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.fx import assumptions, native, program
from fxmlir.dialects.fx.assumptions import Case
from fxmlir.passes.decompose import faults, policy, probes

# These address storage itself, so what they give depends on how an earlier op laid it out.
_READ_LAYOUT = ("aten.as_strided", "aten.resize", "aten.set_", "aten.is_set_to")


def _cases(op: ir.Operation, settings: program.Settings) -> Iterator[Case]:
    node, matters = native.node_of(op), native.SHARING_MATTERS in op.attributes
    if not settings.inputs_are_guarded and (matters or op.name.startswith(_READ_LAYOUT)):
        yield Case(node, other_strides=True)
    # An op of a native family computes its own shape, and the kernel that reads it checks that.
    is_native = policy.family(op.name) and not policy.has_rule(op, settings)
    if not settings.symbols or is_native or None in map(types.type_of, op.operands):
        return
    call = probes.Call.of(op, settings)
    fresh = call.examples.keys() - settings.examples.keys() - set(call.sizes)
    if torch.Tag.pointwise in call.op.tags or fresh:
        return
    guarded = settings.examples if settings.inputs_are_guarded else {}
    natural = (name for name in call.sizes if settings.symbols.get(name, {}).get("min") == 0)
    if names := tuple(name for name in natural if name not in guarded):
        shares = native.ALIASES in op.attributes if matters else None
        yield from (Case(node, sizes) for sizes in probes.breaking_sizes(call, names, shares))


def record(function: ir.Operation, settings: program.Settings) -> dict[ir.Value, str]:
    """Returns the results of the ops for which that could not be found out, with the reasons."""
    found = assumptions.read(function)
    unknown = {}
    for op in ops.children(function):
        if op.name.startswith("aten.") and types.tensors_in(types.type_of(op.result)):
            try:
                with faults.contained(op, settings):
                    found += _cases(op, settings)
            except faults.Fault as fault:
                unknown[op.result] = str(fault)
            except Unsupported:  # an op that this torch does not have
                pass
    assumptions.write(function, found)
    return unknown
