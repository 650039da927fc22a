"""Typed views of ops, in the manner of ODS: a class declares each attribute once, with its type.

    class LoopOp(OpView):
        trips = Declared(integer)
        unroll = Declared(flag, default=False)

`LoopOp(op).trips` reads the op each time, and `LoopOp(op).unroll = True` writes to it.
"""

import enum
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fxmlir.dialects.core import attributes, expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import cached
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Size

T = TypeVar("T")
E = TypeVar("E", bound=enum.StrEnum)

_REQUIRED: Any = object()


class OpView:
    def __init__(self, op: ir.Operation) -> None:
        self.op = op


@cached
def _parsed(parse: Callable[[Any], Any], attribute: ir.Attribute) -> Any:
    return parse(attributes.decode(attribute))


class Declared(Generic[T]):
    """An attribute, which is absent at its `default`. Reading a missing one raises `KeyError`.

    `parse` takes what `attributes.decode` gives. A value with a method `as_attribute` is written as
    what that returns.
    """

    def __init__(
        self, parse: Callable[[Any], T], *, name: str = "", default: Any = _REQUIRED
    ) -> None:
        self.parse = parse
        self.name = name
        self.default: T = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name

    def __get__(self, view: OpView, owner: type | None = None) -> T:
        present = view.op.attributes
        if self.name in present:
            value: T = _parsed(self.parse, present[self.name])
            return value
        if self.default is _REQUIRED:
            raise KeyError(self.name)
        return self.default

    def __set__(self, view: OpView, value: T) -> None:
        if value != self.default:
            plain = value.as_attribute() if hasattr(value, "as_attribute") else value
            attributes.put(view.op, self.name, plain)
        elif self.name in view.op.attributes:
            del view.op.attributes[self.name]


def _of_type(kind: type[T], wanted: str) -> Callable[[Any], T]:
    def parse(value: Any) -> T:
        if not isinstance(value, kind):
            raise Unsupported(f"has {value!r:.80} where it needs {wanted}")
        return value

    return parse


flag = _of_type(bool, "true or false")
integer = _of_type(int, "an integer")
string = _of_type(str, "a string")
_list = _of_type(tuple, "a list")


def size(value: Any) -> Size:
    """An integer, or the text of an expression."""
    return value if isinstance(value, int) else expr.parse(string(value))


def list_of(parse: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    return lambda value: tuple(map(parse, _list(value)))


def pair(value: Any) -> tuple[int, int]:
    if len(_list(value)) != 2:
        raise Unsupported(f"has {value!r:.80} where it needs two integers")
    return integer(value[0]), integer(value[1])


def optional(parse: Callable[[Any], T]) -> Callable[[Any], T | None]:
    """For an attribute whose default is None."""
    return parse


def one_of(choices: type[E], wanted: str) -> Callable[[Any], E]:
    def parse(value: Any) -> E:
        if value not in list(choices):
            raise Unsupported(f"needs {wanted} among {tuple(map(str, choices))}")
        return choices(value)

    return parse
