"""Changes that a call makes to its arguments, and the tensors that it leaves on its model.

    def step(x, cache):
        cache["sum"] = cache["sum"] + x
        model.last_input = x

A graph cannot assign, so it returns the new value with its result, and the module assigns it. The
pair is a node of the output's pytree, and so is saved with the graph.
"""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fxmlir import torch_internals

PLACES = "fxmlir_places"  # in a module's `meta`


class Update(NamedTuple):
    path: tuple[tuple[str, Any], ...]  # from `(args, kwargs)`; each step is an item or an attribute
    action: Literal["set", "delete", "refill", "leave"]  # `refill` gives a list new items


@dataclass(frozen=True)
class Places:
    """The dict and the key for each update that leaves a value on the model."""

    by_update: Mapping[Update, tuple[dict[Any, Any], Any]]

    def __deepcopy__(self, memo: Any) -> "Places":
        """A copy of a module has no model, and nor has a loaded one."""
        return Places({})


@dataclass
class WithUpdates:
    result: Any
    values: dict[Update, Any]

    def apply(self, model: Places, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the result. Each place is found before any is changed."""
        places = [
            model.by_update.get(update, ({}, None))
            if update.action == "leave"
            else _place(update, (args, kwargs))
            for update in self.values
        ]
        for (update, value), (holder, key) in zip(self.values.items(), places, strict=True):
            if update.action == "delete":
                del holder[key]
            else:
                holder[key] = value
        return self.result


def _place(update: Update, holder: Any) -> tuple[Any, Any]:
    steps = list(update.path)
    if update.action == "refill":
        steps.append(("item", slice(None)))
    *way, (last_kind, last_key) = steps
    for kind, key in way:
        holder = holder[key] if kind == "item" else getattr(holder, key)
    return holder if last_kind == "item" else vars(holder), last_key


def _flatten(pair: WithUpdates) -> tuple[list[Any], str]:
    updates = sorted(pair.values, key=repr)
    return [pair.result, *map(pair.values.__getitem__, updates)], json.dumps(updates)


@functools.lru_cache(maxsize=256)
def _parse(context: str) -> list[Update]:
    return [Update(tuple(map(tuple, path)), action) for path, action in json.loads(context)]


def _unflatten(children: Iterable[Any], context: str) -> WithUpdates:
    result, *values = children
    return WithUpdates(result, dict(zip(_parse(context), values, strict=True)))


torch_internals.register_pytree(WithUpdates, "fxmlir.WithUpdates", _flatten, _unflatten)


def applied_by(method: Callable[..., Any]) -> Callable[..., Any]:
    """A module's `forward` or `__call__`, with the assignments."""

    @functools.wraps(method)
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(module, *args, **kwargs)
        if not isinstance(result, WithUpdates):
            return result
        return result.apply(module.meta.get(PLACES) or Places({}), args, kwargs)

    return call
