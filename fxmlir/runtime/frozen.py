"""Notices a change to the weights that `freeze` has made others of."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxmlir import torch_internals

KEY = "fxmlir_frozen"  # in a module's `meta`


class Watch:
    """It holds them weakly: a weight that is gone cannot change, and its memory should be free."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.names = list(weights)
        self._weights = list(map(weakref.ref, weights.values()))
        self._stamps = list(map(torch_internals.stamp, weights.values()))

    def changed(self) -> list[str]:
        stamp = torch_internals.stamp
        return [
            name
            for name, reference, before in zip(self.names, self._weights, self._stamps, strict=True)
            if (weight := reference()) is not None and stamp(weight) != before
        ]

    def holds(self, weights: Sequence[Any]) -> bool:
        """Whether these are the very tensors, unchanged."""
        same = all(ours() is theirs for ours, theirs in zip(self._weights, weights, strict=True))
        return same and list(map(torch_internals.stamp, weights)) == self._stamps

    def gone(self) -> list[str]:
        pairs = zip(self.names, self._weights, strict=True)
        return [name for name, reference in pairs if reference() is None]

    def check(self) -> None:
        if changed := self.changed():
            more = f" and {len(changed) - 1} more" * (len(changed) > 1)
            raise RuntimeError(
                f"'{changed[0]}'{more} changed after freeze=True had folded it into other weights; "
                "compile the model again"
            )

    def __deepcopy__(self, memo: Any) -> Watch:
        """A copy of a module has weights of its own, and owes nothing to those."""
        self.check()
        return Watch({})


def check(module: torch.nn.Module) -> None:
    for watch in getattr(module, "meta", {}).get(KEY, ()):
        watch.check()
