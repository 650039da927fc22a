"""Union-find."""

from collections.abc import Hashable, Sequence


class DisjointSets:
    """Each key is in a set of its own until it is joined."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def root(self, key: Hashable) -> Hashable:
        """The same key for all of a set."""
        parents = self._parents
        while (parent := parents.get(key)) is not None:
            parents[key] = parents.get(parent, parent)
            key = parent
        return key

    def join(self, keys: Sequence[Hashable]) -> None:
        first, *others = dict.fromkeys(map(self.root, keys))
        for other in others:
            self._parents[other] = first
