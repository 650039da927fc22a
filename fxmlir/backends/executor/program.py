"""Instructions for the executor, and the frame of words that they work on."""

from __future__ import annotations

import ctypes
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.backends.executor import routines


@dataclass(frozen=True)
class Cell:
    """A word of the frame. As an argument it gives its value, or else its address."""

    index: int
    is_address: bool = False

    @property
    def address(self) -> Cell:
        return Cell(self.index, is_address=True)

    def __add__(self, words: int) -> Cell:
        return Cell(self.index + words, self.is_address)


@dataclass(frozen=True, eq=False)
class _Text:
    data: bytes

    @property
    def address(self) -> int:
        return ctypes.cast(ctypes.c_char_p(self.data), ctypes.c_void_p).value or 0


OPERANDS = Cell(routines.OPERANDS)
THREAD = Cell(routines.THREAD)
TEAM = Cell(routines.TEAM)


class Program:
    """A constant is an integer, or any other key, which is looked up when a frame is made.

    An address must be a key, since a program is pickled for other processes.
    """

    def __init__(self) -> None:
        self._code = array("q")
        self._words = array("q", [0] * routines.HEADER)
        self._arrays: dict[tuple[Hashable, ...], Cell] = {}
        self._keys: dict[Hashable, list[int]] = defaultdict(list)  # the words that each is in
        self._texts: dict[str, _Text] = {}
        self._handles = 0
        self.results = 0  # how many of the first handles are

    def __len__(self) -> int:
        return len(self._code) // routines.INSTRUCTION_WORDS

    def variables(self, count: int = 1) -> Cell:
        """The first of some new words, which are 0 at the start of each call."""
        self._words.extend([0] * count)
        return Cell(len(self._words) - count)

    def handles(self, count: int = 1) -> Cell:
        """Likewise for words that own a tensor, and run downwards. The call's end releases them."""
        self._handles += count
        return Cell(count - self._handles - 1)

    def constants(self, values: Iterable[Hashable]) -> Cell:
        if (first := self._arrays.get(values := tuple(values))) is None:
            first = self._arrays[values] = self.variables(len(values))
            for index, value in enumerate(values, first.index):
                if isinstance(value, int):
                    self._words[index] = value
                else:
                    self._keys[value].append(index)
        return first

    def text(self, text: str) -> _Text:
        """A constant for the address of a C string."""
        return self._texts.setdefault(text, _Text(text.encode()))

    def emit(self, function: Hashable, *arguments: Hashable, ranges: Sequence[str] = ()) -> None:
        """Torch's profiler shows the instruction within `ranges`, the outermost first."""
        for item in (function, *arguments):
            cell = item if isinstance(item, Cell) else self.constants((item,))
            self._code.append(8 * cell.index + cell.is_address)
        self._code.extend([0] * (routines.ARGUMENTS - len(arguments)))
        names = [*map(self.text, ranges), *[0] * (routines.RANGES - len(ranges))]
        self._code.append(8 * self.constants(names).index if ranges else 0)

    def frame(self, look_up: Callable[[Any], int]) -> bytes:
        """It is valid while this program lives, and gets no more instructions."""
        words = self._words[:]
        words[routines.CODE], _ = self._code.buffer_info()
        words[routines.INSTRUCTIONS] = len(self)
        words[routines.LENGTH] = len(words)
        words[routines.HANDLES] = self._handles
        words[routines.RESULTS] = self.results
        for key, indices in self._keys.items():
            value = key.address if isinstance(key, _Text) else look_up(key)
            for index in indices:
                words[index] = value
        return words.tobytes()
