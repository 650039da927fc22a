"""Memory, loops and calls in the upstream dialects."""

import contextlib
import platform
from collections.abc import Callable, Iterator, Sequence

from fxmlir.backends.llvm import processor
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, lanes_type, make, shuffle, where
from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I32, I64, DType
from fxmlir.dialects.fx import program

_DYNAMIC_INDEX = -(2**31)
_SEQUENTIALLY_CONSISTENT = 7  # in `llvm.fence`


def pointer_type() -> ir.Type:
    return attributes.parse_type("!llvm.ptr")


def _i32(value: int) -> ir.Attribute:
    return ir.IntegerAttr.get(lanes_type(I32, 0), value)


def element(base: ir.Value, dtype: DType, offset: Lanes | int) -> ir.Value:
    """The address of an element, or a vector of addresses."""
    offset = constant(offset, I64) if isinstance(offset, int) else offset
    result = ir.VectorType.get([offset.width], pointer_type()) if offset.width else pointer_type()
    attrs = {
        "rawConstantIndices": ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
        "elem_type": ir.TypeAttr.get(lanes_type(dtype, 0)),
    }
    return ops.create("llvm.getelementptr", [result], [base, offset.ir], attrs).result


class FirstLanes(Lanes):
    """The mask of a tail, which has at least one lane."""

    __slots__ = ("count",)

    def __init__(self, count: Lanes | int, width: int) -> None:
        limit = count if isinstance(count, int) else count.convert("trunci", I32)
        super().__init__((make("vector.step", I32, width) < limit).ir, BOOL, width)
        self.count = count


def has_fast_masks() -> bool:
    """Without AVX-512, shorter or single accesses beat masked ones."""
    return processor.has_avx512()


def _run_length(address: ir.Value, mask: Lanes | None) -> int:
    is_run = not isinstance(address.type, ir.VectorType) and not has_fast_masks()
    count = mask.count if is_run and isinstance(mask, FirstLanes) else 0
    return count if isinstance(count, int) else 0


def lane_addresses(
    first: ir.Value, dtype: DType, step: Lanes, width: int, tail: FirstLanes | None
) -> list[ir.Value]:
    """Of lanes that lie `step` elements apart. Those past a tail get its last one's, or none."""
    count = tail.count if tail else width
    if isinstance(count, int):
        return [element(first, dtype, step * lane) for lane in range(count)]
    return [element(first, dtype, step * apply("min", count - 1, lane)) for lane in range(width)]


def load_lanes(addresses: Sequence[ir.Value], dtype: DType, width: int) -> Lanes:
    """Volatile, or LLVM would make gathers of them."""
    attrs = {"alignment": dtype.bytes, "volatile_": ir.UnitAttr.get()}
    found = [make("llvm.load", dtype, 0, address, **attrs).ir for address in addresses]
    padding = [constant(0, dtype).ir] * (width - len(found))
    return make("vector.from_elements", dtype, width, *found, *padding)


def store_lanes(addresses: Sequence[ir.Value], value: Lanes) -> None:
    """Backwards, so that the last lane of a tail overwrites those past it."""
    for lane, address in reversed(list(enumerate(addresses))):
        store(address, value.lane(lane))


def load(address: ir.Value, dtype: DType, width: int = 0, mask: Lanes | None = None) -> Lanes:
    """Consecutive elements. Lanes that are masked off are not read, and give 0."""
    if mask is None:
        return make("llvm.load", dtype, width, address, alignment=dtype.bytes)
    if (count := _run_length(address, mask)) and dtype.bits < 32:
        run, zeros = load(address, dtype, count), constant(0, dtype, count)
        return shuffle(run, zeros, [min(lane, count) for lane in range(width)])
    count = max(width, 1)
    operands = (address, mask.spread(count).ir, constant(0, dtype, count).ir)
    scattered = isinstance(address.type, ir.VectorType)
    name = "llvm.intr.masked.gather" if scattered else "llvm.intr.masked.load"
    loaded = make(name, dtype, count, *operands, alignment=_i32(dtype.bytes))
    return loaded if width else loaded.first()


def load_input(address: ir.Value, dtype: DType, width: int) -> Lanes:
    """From memory that the kernel never writes, so LLVM may share equal work across stores."""
    return make(
        "llvm.load", dtype, width, address, alignment=dtype.bytes, invariant=ir.UnitAttr.get()
    )


def store(address: ir.Value, value: Lanes, mask: Lanes | None = None) -> None:
    if mask is None:
        ops.create("llvm.store", [], [value.ir, address], {"alignment": value.dtype.bytes})
    elif count := _run_length(address, mask):
        store(address, shuffle(value, value, range(count)))
    else:
        scattered = isinstance(address.type, ir.VectorType)
        name = "llvm.intr.masked.scatter" if scattered else "llvm.intr.masked.store"
        ops.create(name, [], [value.ir, address, mask.ir], {"alignment": _i32(value.dtype.bytes)})


def store_past_caches(address: ir.Value, value: Lanes, alignment: int) -> None:
    """Volatile, or LLVM would merge it with an ordinary store in another branch."""
    flags = dict.fromkeys(("nontemporal", "volatile_"), ir.UnitAttr.get())
    ops.create("llvm.store", [], [value.ir, address], {"alignment": alignment, **flags})


def fence() -> None:
    """Other threads see stores that went past the caches only after one."""
    ops.create("llvm.fence", attrs={"ordering": _SEQUENTIALLY_CONSISTENT})


def load_pointer(address: ir.Value) -> ir.Value:
    return ops.create("llvm.load", [pointer_type()], [address]).result


def allocate(function: ir.Operation, dtype: DType, count: int, width: int = 0) -> ir.Value:
    """Stack memory. LLVM keeps a single value or vector in registers."""
    with ir.InsertionPoint.at_block_begin(ops.body(function)):
        attrs = {"elem_type": ir.TypeAttr.get(lanes_type(dtype, width)), "alignment": 64}
        return ops.create("llvm.alloca", [pointer_type()], [constant(count, I64).ir], attrs).result


@contextlib.contextmanager
def loop(start: Lanes, stop: Lanes, step: int = 1) -> Iterator[Lanes]:
    op = ops.create("scf.for", [], [start.ir, stop.ir, constant(step, I64).ir], regions=1)
    if step == 1:
        # LLVM's vectoriser has nothing to gain, and takes exponential time over `x = x * x` chains.
        done = ir.Attribute.parse("#llvm.loop_annotation<isVectorized = true>")
        op.attributes["loop_annotation"] = done
    block = op.regions[0].blocks.append(start.ir.type)
    with ir.InsertionPoint(block):
        yield Lanes(block.arguments[0], I64, 0)
        ops.create("scf.yield")


@contextlib.contextmanager
def only_if(condition: Lanes) -> Iterator[ir.Operation]:
    op = ops.create("scf.if", [], [condition.ir], regions=2)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield op
        ops.create("scf.yield")


@contextlib.contextmanager
def otherwise(branch: ir.Operation) -> Iterator[None]:
    """The other arm of an `only_if`."""
    with ir.InsertionPoint(branch.regions[1].blocks.append()):
        yield
        ops.create("scf.yield")


def unless(condition: Lanes, usual: Lanes, rare: Callable[[], Lanes]) -> Lanes:
    """`where(condition, rare(), usual)`, which runs the code of `rare` only if a lane needs it."""
    op = ops.create("scf.if", [usual.ir.type], [condition.any().ir], regions=2)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        ops.create("scf.yield", operands=[where(condition, rare(), usual).ir])
    with ir.InsertionPoint(op.regions[1].blocks.append()):
        ops.create("scf.yield", operands=[usual.ir])
    return Lanes(op.result, usual.dtype, usual.width)


def or_zeros(condition: Lanes, compute: Callable[[], Lanes]) -> Lanes:
    """Runs the code of `compute` only where a scalar condition holds."""
    stand_in = ops.create("scf.if", [], [condition.ir], regions=2)
    with ir.InsertionPoint(block := stand_in.regions[0].blocks.append()):
        ops.create("scf.yield", operands=[(x := compute()).ir])
    op = ops.create("scf.if", [x.ir.type], [condition.ir], regions=2)
    block.append_to(op.regions[0])
    stand_in.erase()
    with ir.InsertionPoint(op.regions[1].blocks.append()):
        ops.create("scf.yield", operands=[constant(0, x.dtype, x.width).ir])
    return Lanes(op.result, x.dtype, x.width)


class Externals(dict[str, None]):
    """The functions outside the module that it calls."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module

    def call(self, name: str, results: Sequence[ir.Type], *operands: ir.Value) -> ir.Operation:
        if name not in self:
            self[name] = None
            signature = ir.FunctionType.get([x.type for x in operands], results)
            attrs = {"sym_name": name, "sym_visibility": "private"}
            with ir.InsertionPoint(self.module.body):
                ops.create(
                    "func.func",
                    attrs={**attrs, "function_type": ir.TypeAttr.get(signature)},
                    regions=1,
                )
        return call(name, results, *operands)


def call_at(address: ir.Value, *operands: ir.Value) -> Lanes:
    """Calls a function that gives a 64-bit word."""
    attrs = {
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([1 + len(operands), 0]),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
    }
    return make("llvm.call", I64, 0, address, *operands, **attrs)


def call(name: str, results: Sequence[ir.Type], *operands: ir.Value) -> ir.Operation:
    return ops.create("func.call", results, operands, {"callee": ir.FlatSymbolRefAttr.get(name)})


def address_of(function: ir.Operation) -> ir.Value:
    return address_by_name(program.name_of(function), function.attributes["function_type"].value)


def address_by_name(name: str, type_: ir.Type) -> ir.Value:
    attrs = {"value": ir.FlatSymbolRefAttr.get(name)}
    reference = ops.create("func.constant", [type_], attrs=attrs).result
    return ops.create("builtin.unrealized_conversion_cast", [pointer_type()], [reference]).result


def intrinsic(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    return _intrinsic(name, [result], operands).result


def pause() -> None:
    """Tells the processor that this is a loop that waits for another thread."""
    if platform.machine() == "x86_64":
        _intrinsic("llvm.x86.sse2.pause", [], [])


def _intrinsic(name: str, results: Sequence[ir.Type], operands: Sequence[ir.Value]) -> ir.Operation:
    attrs = {
        "intrin": name,
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
    }
    return ops.create("llvm.call_intrinsic", results, operands, attrs)


def opaque(x: Lanes) -> Lanes:
    """The same floats, of which LLVM knows nothing."""
    return Lanes(intrinsic("llvm.arithmetic.fence", x.ir.type, x.ir), x.dtype, x.width)


def for_update(x: Lanes) -> Lanes:
    """What was loaded, to be stored back in some lanes. LLVM would make that a masked store."""
    return opaque(x) if x.dtype.is_float and x.width and not has_fast_masks() else x


def prefetch(address: ir.Value, *, write: bool, level: int = 1) -> None:
    """Asks for a line in the cache of this level. The line need not exist."""
    attrs = {"rw": _i32(write), "hint": _i32(4 - level), "cache": _i32(1)}
    ops.create("llvm.intr.prefetch", [], [address], attrs)
