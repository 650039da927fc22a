"""Notices a change to the weights that others have been made of."""

from __future__ import annotations

import copy
import operator
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxmlir import torch_types
from fxmlir.freezing.writes import Witness, Witnesses
from fxmlir.weights import Weights, find

KEY = "fxmlir_frozen"  # in a module's `meta`
_SLOW_TO_READ = 1 << 20  # bytes


class Watch:
    """It holds them weakly: a weight that is gone cannot change, and its memory should be free."""

    def __init__(
        self, weights: Mapping[str, torch.Tensor], folded_by: str = "", kept: Sequence[str] = ()
    ) -> None:
        """`folded_by` is the option's name. The module still holds those whose paths are `kept`."""
        self.names = list(weights)
        self.folded_by = folded_by
        self.kept = list(kept)
        self._witnesses = {name: Witness(weight) for name, weight in weights.items()}
        self._together = Witnesses(self._witnesses.values())
        self._tensors = list(map(weakref.ref, weights.values()))
        self._lookup: Weights | None = None
        self._has_warned = False

    def changed(self) -> list[str]:
        if self._together.are_unchanged():
            return []
        return [name for name, witness in self._witnesses.items() if not witness.is_unchanged()]

    def holds(self, weights: Sequence[Any]) -> bool:
        """Whether these are the very tensors, unchanged."""
        is_same = all(map(operator.is_, map(operator.call, self._tensors), weights))
        return is_same and self._together.are_unchanged()

    def gone(self) -> list[str]:
        return [name for name, witness in self._witnesses.items() if witness.tensor() is None]

    def dropped(self) -> dict[str, torch.Tensor]:
        """Those that the module does not hold, and that are not gone."""
        found = ((name, w.tensor()) for name, w in self._witnesses.items() if name not in self.kept)
        return {name: x for name, x in found if x is not None}

    def _replaced(self, module: torch.nn.Module) -> list[str]:
        if not self.kept:
            return []
        self._lookup = self._lookup or Weights(list(find(module, self.kept)))
        held = zip(self._lookup.paths, self._lookup.of(module), strict=True)
        return [path for path, x in held if not self._witnesses[path].is_of(x)]

    def check(self, module: torch.nn.Module) -> None:
        if changed := self.changed() or self._replaced(module):
            raise changed_after_folding(changed, self.folded_by)
        if self._together.unmarked_bytes >= _SLOW_TO_READ and not self._has_warned:
            self._has_warned = True
            name = next(name for name, x in self._witnesses.items() if x.unmarked_bytes)
            warnings.warn(
                f"each call reads {self._together.unmarked_bytes >> 20} MiB to check that weights "
                f"such as '{name}' have not changed since {self.folded_by}, because NumPy or "
                "another process shares their memory; compile a deep copy of the model, or save "
                "this module and load it",
                stacklevel=2,
            )

    def __deepcopy__(self, memo: Any) -> Watch:
        """A copy of a module has weights of its own, and owes nothing to the others."""
        if changed := self.changed():
            raise changed_after_folding(changed, self.folded_by)
        weights = {path: self._witnesses[path].tensor() for path in self.kept}
        copies = {path: copy.deepcopy(x, memo) for path, x in weights.items() if x is not None}
        return Watch(copies, self.folded_by, list(copies))


def changed_after_folding(names: Sequence[str], folded_by: str) -> RuntimeError:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return RuntimeError(
        f"'{names[0]}'{more} changed after {folded_by} had folded it into other weights; "
        "compile the model again"
    )


def of(module: torch.nn.Module) -> tuple[Watch, ...]:
    return tuple(getattr(module, "meta", {}).get(KEY, ()))


def add(module: torch.fx.GraphModule, weights: Mapping[str, Any], folded_by: str) -> None:
    """Watches the plain tensors among `weights`, which go by the paths that they had."""
    watched = {path: x for path, x in weights.items() if torch_types.is_ordinary(x)}
    kept = [path for path, held in find(module, watched).items() if held is watched[path]]
    module.meta[KEY] = (*of(module), Watch(watched, folded_by, kept))
