"""Turns the points of an iteration space into scalar ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxmlir.dialects import fx
from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, F32, F64, I8, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target
from fxmlir.passes.schedule import philox, scalars
from fxmlir.passes.schedule.loop.order_scatters import OWNER
from fxmlir.passes.space import Point, Space, Store


@dataclass(frozen=True)
class LoweringContext:
    """What holds for all the nests of one kernel."""

    buffers: Mapping[Any, ir.Value]  # by the source's argument, or by the output that is made
    target: Target
    fast: bool  # numerics
    passed: set[ir.Value] = field(default_factory=set)  # checks that an earlier phase has made


class PointLowering:
    """`names` has the name in kernel form of each axis. The caller fills `values`, in order."""

    def __init__(self, space: Space, names: dict[str, str], context: LoweringContext) -> None:
        self.space, self.names, self.context = space, names, context
        self.renaming = {old: expr.symbol(new) for old, new in names.items()}
        self.values: dict[Point, ir.Value] = {}
        self.indices: dict[str, ir.Value] = {}

    def renamed(self, e: Size) -> Size:
        for name in expr.symbols(e) & (self.space.gathered.keys() - self.indices.keys()):
            point, limit = self.space.gathered[name]
            capped = scalars.apply("min", self.values[point], scalars.index(limit - 1))
            self.indices[name] = scalars.apply("max", capped, 0)
        return expr.substitute(e, self.renaming)

    def bounds(self, point: Point) -> list[Size]:
        """The conditions for a point to be a real element."""
        if not point.may_be_out_of_range:
            return []
        pairs = zip(point.index, point.definition.type.shape, strict=True)
        needed = [room for i, size in pairs for room in (i, size - 1 - i)]
        return [self.renamed(room) for room in needed if not self.space.ranges.nonnegative(room)]

    def when(self, conditions: Sequence[Size]) -> ir.Value:
        return scalars.addressed("kernel.when", BOOL, [], self.indices, when=conditions)

    def load(self, point: Point) -> ir.Value:
        dtype, at, when = (
            point.definition.type.dtype,
            self.renamed(point.offset),
            self.bounds(point),
        )
        buffer = [self.context.buffers[point.buffer]]
        stored_as = I8 if dtype is BOOL else dtype
        loaded = scalars.addressed("kernel.load", stored_as, buffer, self.indices, at, when)
        return scalars.cast(loaded, stored_as, dtype)

    def cast(self, point: Point) -> ir.Value:
        (source,), target = point.operands, point.definition.type.dtype
        if self.context.fast and target is F32 and source.definition.attrs.get("implicit"):
            return self.values[source.operands[0]]
        return scalars.cast(self.values[source], source.definition.type.dtype, target)

    def check(self, point: Point, ok: ir.Value) -> None:
        bounds, elements = self.bounds(point), self.space.stores[0].output.checked_for
        if elements is not None and not self.space.ranges.nonnegative(elements - 1):
            bounds.append(elements - 1)
        if bounds:
            ok = scalars.apply("or", ok, scalars.apply("xor", self.when(bounds), 1))
        ops.create("kernel.check", [], [ok], {"error": point.definition.attrs["error"]})

    def scan(self, point: Point, x: ir.Value) -> ir.Value:
        kind, dtype = point.definition.attrs["kind"], point.definition.type.dtype
        wide = F64 if dtype.is_float and kind not in ("min", "max") else dtype
        x, axis = scalars.cast(x, dtype, wide), self.names[str(point.scans)]
        return scalars.cast(
            scalars.build("kernel.scan", wide, x, kind=kind, axis=axis), wide, dtype
        )

    def store(self, store: Store, owners: int) -> None:
        with store.point.definition.op.location:
            self._store(store, owners)

    def _store(self, store: Store, owners: int) -> None:
        output, value, dtype = store.output, self.values[store.point], store.output.type.dtype
        buffer = self.context.buffers[output if output.target is None else output.target]
        at, when, stored_as = self.renamed(store.offset), [], I8 if dtype is BOOL else dtype
        if store.place is not None:
            past_the_end = self.space.gathered[store.place].limit - 1
            when = [self.renamed(past_the_end - 1 - expr.symbol(store.place))]
        if output.scatter is not None and output.scatter.kind is not None:
            if owners > 1:
                owner = scalars.apply("and", self.indices[str(store.place)], owners - 1)
                mine = scalars.apply("eq", owner, scalars.index(expr.symbol(OWNER)))
                ops.create("kernel.guard", [], [mine])
            old = scalars.addressed("kernel.load", stored_as, [buffer], self.indices, at, when)
            terms = scalars.cast(old, stored_as, dtype), value
            wide = (scalars.cast(x, dtype, dtype.widened) for x in terms)
            value = scalars.cast(scalars.fold(output.scatter.kind, *wide), dtype.widened, dtype)
        scalars.store(buffer, scalars.cast(value, dtype, stored_as), at, self.indices, when)

    def value(self, point: Point) -> ir.Value:
        definition, operands = point.definition, [self.values[p] for p in point.operands]
        dtype = definition.type.dtype
        if point.buffer is not None:
            return self.load(point)
        match definition.name:
            case "fx.constant":
                return scalars.constant(definition.attrs["value"], dtype)
            case "fx.iota":
                at = self.renamed(point.offset)
                return scalars.addressed("kernel.index", I64, [], self.indices, at)
            case "fx.cast":
                return self.cast(point)
            case "fx.bitcast":
                same = operands[0].type == scalars.scalar_type(dtype)
                return operands[0] if same else scalars.build("arith.bitcast", dtype, *operands)
            case "fx.select":
                return scalars.select(*operands)
            case "fx.philox":
                return philox.emit(*operands)
            case "fx.concat":
                return scalars.select(self.when([self.renamed(point.offset)]), *operands)
            case "fx.check":
                if definition.op.result not in self.context.passed:
                    self.check(point, operands[1])
                return operands[0]
            case "fx.scan":
                return self.scan(point, operands[0])
            case "fx.reduce":
                axes, within = (
                    [self.names[axis] for axis in self.space.inner if axis in chosen]
                    for chosen in (point.reduces, point.axes)
                )
                total = scalars.reduce(operands[0], definition.attrs["kind"], axes, within)
                # Triton's sums do not start from +0, so that of -0s would keep its sign.
                is_float_sum = definition.attrs["kind"] == "sum" and dtype.is_float
                for_gpu = self.context.target.processor == "gpu"
                return scalars.apply("add", total, 0) if is_float_sum and for_gpu else total
        return scalars.apply(fx.POINTWISE[definition.name].name, *operands)
