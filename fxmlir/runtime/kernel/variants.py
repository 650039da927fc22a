"""One kernel's programs for one target. Each is scheduled for some sizes, and kept in the cache."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fxmlir import cache, targets
from fxmlir.backends.interface import Interface, Program
from fxmlir.backends.llvm import host, jit
from fxmlir.dialects.core import regions
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target

Sizes = Mapping[str, int]


@dataclass
class _Variant:
    interface: Interface
    built: Program | Callable[[], Program]  # or what runs its back end

    def program(self) -> Program:
        if callable(self.built):
            with ir_context():  # for its lock
                self.built = self.built() if callable(self.built) else self.built
        return self.built


class Variants:
    def __init__(
        self,
        name: str,
        text: str,
        target: Target,
        contiguous: frozenset[int],
        expected: Sequence[Sizes],
    ) -> None:
        """`contiguous` lists the arguments to take as contiguous, whatever their types say.

        It is scheduled for each of the `expected` sizes, a list that may grow, before any other.
        """
        self._expected = expected
        self._scheduled = 0  # how many of those
        self._text = text
        self._target = target
        self._contiguous = contiguous
        self._known: list[_Variant] = []
        # The name is a hash of the text without its locations, which only a GPU's code has.
        code = (name, host.identity()) if target.processor == "cpu" else text
        self._key = code, target, tuple(sorted(contiguous))

    def _entry(self, examples: Sizes) -> tuple[object, ...]:
        return self._key, tuple(sorted(examples.items()))

    def _keep(self, built: Program, examples: Sizes) -> Program:
        """The cache also has a list of the sizes at which the kernel has been scheduled."""

        def put() -> None:
            cache.put(self._entry(examples), built)
            if built.interface.symbols:
                listed = cache.get(self._key) or {}
                cache.put(self._key, {built.interface.tuned_for: dict(examples), **listed})

        jit.afterwards(put)
        return built

    def _from_cache(self, examples: Sizes) -> _Variant | None:
        """The first variant is for these very sizes, and a later one is any that suits them."""
        found = cache.get(self._entry(examples))
        if found is None and self._known:
            listed = (cache.get(self._key) or {}).items()
            suited = (sizes for tuned_for, sizes in listed if regions.holds(tuned_for, examples))
            found = next(filter(None, map(cache.get, map(self._entry, suited))), None)
        return found and _Variant(found.interface, found)

    def _find(self, examples: Sizes) -> _Variant | None:
        return next(
            (v for v in self._known if regions.holds(v.interface.tuned_for, examples)), None
        )

    def _tuned(self, examples: Sizes) -> _Variant:
        """Only a call that needs a compile waits for another thread's."""
        self._schedule_expected()
        if (found := self._find(examples)) is not None:
            return found
        if (found := self._from_cache(examples)) is None:
            with ir_context():
                if (found := self._find(examples)) is None:
                    built = targets.build(self._text, self._target, self._contiguous, examples)
                    found = _Variant(built.interface, self._keep(built, examples))
                    self._known.append(found)
                return found
        self._known.append(found)
        return found

    def program(self, examples: Sizes, overwrites: Collection[tuple[int, int]] = ()) -> Program:
        """One that is tuned for these values of its symbols. It is built if need be.

        A plan that relies on `overwrites` gets the program that promised them, if this does not.
        """
        tuned = self._tuned(examples)
        able = (v for v in (tuned, *self._known) if set(overwrites) <= set(v.interface.overwrites))
        return next(able, tuned).program()

    def _add(self, examples: Sizes) -> None:
        """The variant for these very sizes. It compiles nothing."""
        if (built := cache.get(self._entry(examples))) is not None:
            self._known.append(_Variant(built.interface, built))
        else:
            interface, finish = targets.build_later(self._text, self._target, examples)
            self._known.append(_Variant(interface, lambda: self._keep(finish(), examples)))

    def _schedule_expected(self) -> None:
        """Two threads may both add one. Then only the first is ever used."""
        while (position := self._scheduled) < len(self._expected):
            self._add(self._expected[position])
            self._scheduled = position + 1

    def overwrites(self, examples: Sizes) -> tuple[tuple[int, int], ...]:
        """The results that may lie over inputs, each with its input. It compiles nothing."""
        if not self._known:
            self._add(examples)
        return self._known[0].interface.overwrites

    def can_overwrite(self, pairs: Collection[tuple[int, int]]) -> bool:
        self._schedule_expected()
        return any(set(pairs) <= set(variant.interface.overwrites) for variant in self._known)

    def for_every_size(self, examples: Sizes) -> Iterator[Program]:
        """Builds all that a call within the ranges of the kernel's symbols could ask for."""

        def conditions_at(sizes: Sizes) -> tuple[Size, ...]:
            return self._tuned(sizes).interface.tuned_for

        symbols = self._tuned(examples).interface.symbols
        bounds = {name: (facts.get("min"), facts.get("max")) for name, facts in symbols.items()}
        regions.cover(bounds, examples, conditions_at)
        return (variant.program() for variant in list(self._known))
