"""Turns a call that the model would take alike into the form that its example had.

For `forward(self, x, mask=None, **kwargs)`, compiled on `(x,)`:

| the call | is taken as `(x,)` |
|---|---|
| `(x=x)` or `(x, None)` | by the signature |
| `(x, return_dict=True)` or `(x, mask)` | if the model, traced again with that, computes the same |
"""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxmlir.runtime.module.inputs import CONSTANTS, is_same_constant

_MOST_VERDICTS = 64
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Argument(enum.Enum):
    """What a keyword has, if that is no constant."""

    ABSENT = enum.auto()
    TENSOR = enum.auto()


Changes = Mapping[str, Any]  # to the example's keywords


class Keywords:
    def __init__(
        self,
        signature: inspect.Signature,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        changes_nothing: Callable[[Changes], bool],
    ) -> None:
        """`args` and `keywords` are the example's."""
        self.signature = signature
        parameters = signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._count = len(args)
        self._keywords = list(keywords)
        self._unnamed = {key for key in keywords if key not in signature.parameters}
        example = {**dict(zip(self._positional, args, strict=False)), **keywords}
        self._constants = {name: x for name, x in example.items() if _is_constant(x)}
        self._changes_nothing = changes_nothing
        self._verdicts: dict[str, bool] = {}

    def as_in_example(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """A call that the model would refuse is left as it is, for the module to refuse."""
        if len(args) == self._count and list(kwargs) == self._keywords:
            return args, kwargs
        has_names = max(len(args), self._count) <= len(self._positional)
        by_position = dict(zip(self._positional, args, strict=False))
        if (not has_names and len(args) != self._count) or by_position.keys() & kwargs.keys():
            return args, kwargs
        given = {**by_position, **kwargs}
        names = [*self._positional[: self._count], *self._keywords]
        changes: dict[str, Any] = {}
        for name in (name for name in names if name not in given):
            if name in self._defaults and name in self._constants:
                given[name] = self._defaults[name]
            elif name in self._unnamed and name in self._constants:
                given[name] = self._constants[name]
                changes[name] = Argument.ABSENT
            else:
                return args, kwargs
        for name, value in given.items():
            if name not in names and not self._is_default(name, value):
                changes[name] = Argument.TENSOR if isinstance(value, torch.Tensor) else value
        if changes:
            self._check(changes)
        # The model can see the order of those that its `**kwargs` takes.
        unnamed = iter([name for name in given if name in self._unnamed])
        order = [next(unnamed) if name in self._unnamed else name for name in self._keywords]
        positional = [given[name] for name in names[: self._count]] if has_names else args
        return positional, {name: given[name] for name in order}

    def _is_default(self, name: str, value: Any) -> bool:
        if name not in self._defaults:
            return False
        default = self._defaults[name]
        return value is default or (_is_constant(default) and is_same_constant(value, default))

    def _check(self, changes: Changes) -> None:
        known = self._verdicts.get(repr(changes)) if _are_constants(changes) else False
        if known is None:
            known = torch.compiler.disable(self._decide)(changes)
        if not known:
            differences = ", ".join(_describe(name, value) for name, value in changes.items())
            raise ValueError(
                f"unlike its example, this call has {differences}, and the model is not known to "
                "compute the same then; compile it with such a call as the example"
            )

    def _decide(self, changes: Changes) -> bool:
        if len(self._verdicts) >= _MOST_VERDICTS:
            self._verdicts.clear()
        verdict = self._verdicts[repr(changes)] = self._changes_nothing(changes)
        return verdict


def _is_constant(value: Any) -> bool:
    return isinstance(value, CONSTANTS)


def _are_constants(changes: Changes) -> bool:
    return all(_is_constant(value) for value in changes.values())


def _describe(name: str, value: Any) -> str:
    if value is Argument.ABSENT:
        return f"no {name!r}"
    if value is Argument.TENSOR:
        return f"a tensor for {name!r}"
    return f"{name}={value!r}" if _is_constant(value) else f"a {type(value).__name__} for {name!r}"
