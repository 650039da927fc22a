"""Exports a user's callable, and makes up for what `torch.export` loses on the way.

Export records one call. So it ties two arguments that have one example, drops changes to Python
state, and cannot say whether the order of a dict's keys matters, or a size of 1. Where a call gives
cause for doubt, it is traced again in another way, and the two graphs are compared.
"""

import functools
import inspect
import pickle
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from fxmlir import torch_internals, torch_types
from fxmlir.frontend import modes
from fxmlir.runtime.module import source, standing_in
from fxmlir.runtime.module.preconditions import Mode, Preconditions
from fxmlir.runtime.module.updates import Places
from fxmlir.tracing import digests, reach, skeletons, small_sizes, wrapping
from fxmlir.tracing.digests import Digests
from fxmlir.tracing.holders import Globals
from fxmlir.tracing.session import Inputs as Inputs
from fxmlir.tracing.session import Session
from fxmlir.tracing.state import ABSENT, Change, DroppedState, is_same

_SYMBOLIC = (torch.Tensor, torch.SymInt)


@dataclass(frozen=True)
class Traced:
    program: ExportedProgram | GraphModule
    roots: wrapping.Roots
    preconditions: Preconditions
    places: Places
    is_training: bool
    used: set[str]  # the paths of the weights that it reads
    held_elsewhere: dict[str, source.Entry]
    model: standing_in.Model | None


def _each_its_own(inputs: Inputs, module: torch.nn.Module) -> Inputs:
    """Export knows a tensor by its identity, and would guard on the sizes of a view's base."""
    seen = {id(x) for x in (*module.parameters(), *module.buffers())}

    def own(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        is_repeated = id(x) in seen
        seen.add(id(x))
        if x.requires_grad and is_repeated:
            return x.detach().requires_grad_() if x.is_leaf else x.clone()
        if x.requires_grad:
            return x
        return x.detach() if is_repeated or torch_internals.is_view(x) else x

    with torch.enable_grad():
        distinct: Inputs = torch_internals.tree_map(own, inputs)
    return distinct


def _stored_values(values: list[Any]) -> list[list[Any]]:
    return [[x for x in torch_internals.tree_leaves(v) if isinstance(x, _SYMBOLIC)] for v in values]


def _is_alike(a: Any, b: Any) -> bool:
    """Whether they differ at most in their tensors, or in the identity of other objects."""
    (first, first_spec), (second, second_spec) = map(torch_internals.tree_flatten, (a, b))
    return first_spec == second_spec and all(
        is_same(x, y) or (type(x) is type(y) and not isinstance(x, int | float | complex | str))
        for x, y in zip(first, second, strict=True)
    )


def _call_again(session: Session, first: Any) -> Any:
    """For `Session.finish`: the outputs of two calls, each with the tensors that it stored."""
    changes = session.changes
    args, kwargs = session.pristine
    session.start_call((args, kwargs))
    second = session.end_call(session.module(*args, **kwargs))
    for change in session.changes:
        if not _is_alike(change.old, change.new):
            raise DroppedState(f"each call changes {change}")
    session.changes = changes
    stored = _stored_values([change.new for change in changes])
    return (first, stored), (second, _stored_values([change.current for change in changes]))


def _check_repeatable(first: Session, once: Digests, export: Callable[[Session], Any]) -> set[str]:
    """Raises if the Python state that a call leaves has a bearing on the next.

    Returns the names of that which holds something computed from the inputs.
    """
    changes: list[Change] = sorted(first.changes, key=lambda change: change.old is ABSENT)
    cause = f"the call changes {changes[0]}" if changes else "the call has Python state"
    session = Session(first.module, first.function, finish=_call_again)
    try:
        twice = Digests(export(session))
    except DroppedState:
        raise
    except Exception as error:
        raise DroppedState(cause) from error
    one, two = twice.outputs
    if twice.by_path(one) != twice.by_path(two) or not digests.repeats(once.effects, twice.effects):
        raise DroppedState(f"{cause}, and the next then computes something else")
    stored = zip(session.changes, one[1], strict=True)
    return {str(change) for change, values in stored if twice.depends_on_inputs(values)}


def _rotated(value: Any) -> Any:
    """With each dict's first key last."""
    if type(value) is dict:
        items = [(key, _rotated(item)) for key, item in value.items()]
        return dict(items[1:] + items[:1])
    return type(value)(map(_rotated, value)) if type(value) in (list, tuple) else value


def _has_order(value: Any) -> bool:
    if type(value) is dict:
        return len(value) > 1 or _has_order(list(value.values()))
    return type(value) in (list, tuple) and any(map(_has_order, value))


def _minds_order(first: Session, once: Digests, export: Callable[[Session], Any]) -> bool:
    """Whether it computes something else, if the keys of its dicts come in another order."""
    try:
        session = Session(first.module, first.function, _rotated, leaves=first.leaves)
        other = Digests(export(session))
    except Exception:
        return True
    same_outputs = other.by_path(other.outputs) == once.by_path(once.outputs)
    return not same_outputs or sorted(other.effects) != sorted(once.effects)


def _may_see_order(module: torch.nn.Module, inputs: Inputs) -> bool:
    """Of a dict among its arguments, or of the keywords that its `**kwargs` takes."""
    args, kwargs = inputs
    named = inspect.signature(module.forward).parameters
    rest = {key: None for key in kwargs if key not in named}
    return _has_order([args, list(kwargs.values()), rest])


def _mode(roots: wrapping.Roots, program: GraphModule) -> Mode | None:
    """By the graph's ops, and by the modules whose Python asks for `self.training`."""
    found = [modes.of_graph(program)]
    mentions = functools.cache(reach.mentions)
    for prefix, root in roots.items():
        for path, module in root.named_modules(prefix=prefix):
            has_dropout = isinstance(module, torch.nn.MultiheadAttention) and module.dropout > 0
            if has_dropout or mentions(cast(Any, type(module)), "training"):
                found.append((module.training, f"{type(module).__name__} '{path or 'self'}'"))
    known = [Mode(*mode) for mode in found if mode is not None]
    return max(known, key=lambda mode: mode.is_training, default=None)


def _weights(exported: ExportedProgram) -> dict[str, bool]:
    """Whether the graph reads each, by its path."""
    nodes = exported.graph.find_nodes(op="placeholder")
    specs = zip(nodes, exported.graph_signature.input_specs, strict=True)
    return {spec.target: bool(node.users) for node, spec in specs if spec.target}


def _without_unused_roots(
    exported: ExportedProgram, roots: wrapping.Roots
) -> tuple[ExportedProgram | GraphModule, wrapping.Roots]:
    held = [(path.partition(".")[0], is_read) for path, is_read in _weights(exported).items()]
    unused = {name for name, _ in held if name in roots} - {name for name, read in held if read}
    if not unused:
        return exported, roots
    module: Any = exported.module()
    wrapping.drop_unused(module, unused)
    return module, {name: root for name, root in roots.items() if name not in unused}


def _python_generators() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _held_elsewhere(exported: ExportedProgram, reachable: reach.Reach) -> dict[str, source.Entry]:
    """By its path, each constant of the graph that has one place in a list, a dict or a module."""
    places = defaultdict(list)
    for holder in reachable.holders:
        if isinstance(holder.target, dict | list) and not isinstance(holder, Globals):
            for key, x in holder.contents().items():
                if torch_types.is_ordinary(x):
                    places[_layout(x)].append(source.Entry(holder.target, key, x))
    constants: Any = exported.constants
    found = {p: places[_layout(x)] for p, x in constants.items() if torch_types.is_ordinary(x)}
    return {path: entries[0] for path, entries in found.items() if len(entries) == 1}


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    return torch_internals.storage_id(x), x.storage_offset(), x.shape, x.stride(), x.dtype


def trace(function: Callable[..., Any], inputs: Inputs, dynamic_shapes: Any) -> Traced:
    """The function, the modules behind it and the inputs are left as they were."""
    reachable = reach.Reach({(("attribute", "self"),): function})
    for _, part in reachable.modules:
        source.follow(part)
    module, roots = wrapping.wrap(function, reachable)
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):  # which know the tensors
        dynamic_shapes = cast(Any, dynamic_shapes).dynamic_shapes(module, *inputs)
    inputs = _each_its_own(inputs, module)

    def export(session: Session) -> ExportedProgram:
        return session.export(inputs, dynamic_shapes, reachable)

    draws = _python_generators()
    exported = export(session := Session(module, function))
    has_state = session.changes or session.real_tensors.may_hide_state
    has_state = has_state or reachable.has_hidden_state or _python_generators() != draws
    if has_state and (leaves := _check_repeatable(session, Digests(exported), export)):
        exported = export(session := Session(module, function, leaves=leaves))
    minds_order = _may_see_order(module, inputs) and _minds_order(
        session, Digests(exported), export
    )
    branches, is_complete = session.branches.as_source(exported)

    def export_static(small: Inputs) -> ExportedProgram:
        return Session(module, function, leaves=session.leaves).export(small, None, reachable)

    deciding = small_sizes.deciding_branches(exported, inputs, branches, export_static)
    program, roots = _without_unused_roots(exported, roots)
    mode = _mode(roots, exported.graph_module)
    return Traced(
        program,
        roots,
        Preconditions(
            mode,
            minds_order=minds_order,
            branches=branches if is_complete else None,
            deciding_branches=deciding,
        ),
        session.places,
        is_training=module.training if mode is None else mode.is_training,
        used={path for path, is_read in _weights(exported).items() if is_read},
        held_elsewhere=_held_elsewhere(exported, reachable),
        model=skeletons.of(function, inputs, dynamic_shapes),
    )
