"""Changes that a call makes to the dicts, lists and objects among its arguments.

    def step(x, cache):
        cache["sum"] = cache["sum"] + x

A graph cannot assign, so it returns the new value with its result, and the module assigns it. The
pair is a node of the output's pytree, and so is saved with the graph.
"""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fxmlir import torch_internals


class Update(NamedTuple):
    path: tuple[tuple[str, Any], ...]  # from `(args, kwargs)`; each step is an item or an attribute
    action: Literal["set", "delete", "refill"]  # the last gives a list new items


@dataclass
class WithUpdates:
    result: Any
    values: dict[Update, Any]

    def apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the result. Each place is found before any is changed."""
        places = [_place(update, (args, kwargs)) for update in self.values]
        for (update, value), (holder, key) in zip(self.values.items(), places, strict=True):
            if update.action == "delete":
                del holder[key]
            else:
                holder[key] = value
        return self.result


def _place(update: Update, holder: Any) -> tuple[Any, Any]:
    steps: Sequence[tuple[str, Any]]
    steps = [*update.path, ("item", slice(None))] if update.action == "refill" else update.path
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
        return result.apply(args, kwargs) if isinstance(result, WithUpdates) else result

    return call
