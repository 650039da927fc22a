"""Puts a matrix product in one kernel with the groups that come just before and after it.

They cannot share its loops, so each stays a *part* of that kernel, and hands its values on through
scratch memory. A decoder's layer is cut before each norm:

    norm, product, RoPE  |  scores, softmax, product  |  product  |  norm, product  |  product

A product never shares a kernel with one that it depends on, unless both come from one op, as those
of attention do. So the layers of a model are cut alike, and share their kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native
from fxmlir.passes.fuse import limits
from fxmlir.passes.fuse.groups import Group


@dataclass
class Chain:
    """The groups that are the parts of one kernel, in order."""

    groups: list[Group]

    @property
    def views(self) -> list[ir.Operation]:
        return [view for group in self.groups for view in group.views]

    @property
    def product_nodes(self) -> set[str | None]:
        return {ops.node_name(op.location) for group in self.groups for op in group.products}

    def needs(self, earlier: Group) -> bool:
        return any(not earlier.inside.isdisjoint(group.inputs) for group in self.groups)

    def feeds_a_product(self, earlier: Group) -> bool:
        fed = set(earlier.inside)
        for group in self.groups:
            if not fed.isdisjoint(group.inputs):
                if group.products:
                    return True
                fed |= group.inside
        return False

    def can_start_with(self, earlier: Group) -> bool:
        groups = [earlier, *self.groups]
        if not self.needs(earlier) or any(g.writes or g.device != earlier.device for g in groups):
            return False
        sinks = (tree.op for tree in earlier.trees if tree.is_sink)
        stored = {op.result for op in (*sinks, *earlier.views)}
        if any(not stored.isdisjoint(group.tensors_read) for group in self.groups):
            return False
        own_nodes = Chain([earlier]).product_nodes
        if not own_nodes <= self.product_nodes and self.feeds_a_product(earlier):
            return False
        tensors = sum(len(g.inputs) + len(g.tensors_read) + len(g.outputs) for g in groups)
        return tensors <= limits.GROUP_TENSORS and len(groups) <= limits.CHAIN_PARTS


def _chains(groups: Sequence[Group]) -> list[Chain]:
    """From the last group back, so that a norm goes with the product that reads it."""
    found: list[Chain] = []
    end = len(groups)
    while end:
        start = end - 1
        while start and Chain(list(groups[start:end])).can_start_with(groups[start - 1]):
            start -= 1
        if not any(group.products for group in groups[start:end]):
            start = end - 1
        found.append(Chain(list(groups[start:end])))
        end = start
    return found[::-1]


def chain(order: Sequence[ir.Operation | Group]) -> list[ir.Operation | Chain]:
    """The same steps, with each group in a chain, which the views of its results follow."""
    found: list[ir.Operation | Chain] = []
    adjacent: list[Group] = []
    for item in order:
        if isinstance(item, Group):
            adjacent.append(item)
            continue
        if item.name in (native.PARAMETER, native.ATTRIBUTE):  # it can go before them
            found.append(item)
            continue
        has_products = any(group.products for group in adjacent)
        for each in _chains(adjacent) if has_products else (Chain([g]) for g in adjacent):
            found += [each, *each.views]
        found.append(item)
        adjacent = []
    return found
