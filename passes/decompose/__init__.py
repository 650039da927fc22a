"""Rewrites ATen ops into `fx` primitives. An op that cannot be rewritten stays, with the reason.

A rewritten op's native users get an `fx.materialize` of its value, while rewritten users take the
value itself. A view is rewritten for its rewritten users and stays for the others, so it is never
copied.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from fxmlir import torch_internals
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.dialects.fx import native, program, values
from fxmlir.dialects.fx.values import Value
from fxmlir.passes import effects
from fxmlir.passes.canonicalize import erase_dead
from fxmlir.passes.decompose import (
    activations,  # noqa: F401
    arithmetic,  # noqa: F401
    attention_gradients,  # noqa: F401
    bilinear,  # noqa: F401
    complex_numbers,
    convolution_gradients,  # noqa: F401
    counting,  # noqa: F401
    draws,  # noqa: F401
    faults,
    indexing,  # noqa: F401
    losses,  # noqa: F401
    movement,  # noqa: F401
    norms,  # noqa: F401
    packed_weights,  # noqa: F401
    policy,
    pooling,  # noqa: F401
    probes,
    products,
    reductions,  # noqa: F401
    scans,  # noqa: F401
    small_sizes,
    softmaxes,
    special,  # noqa: F401
    tracing,
)
from fxmlir.passes.decompose.complex_numbers import Complex
from fxmlir.passes.decompose.custom import DECOMPOSITIONS
from fxmlir.passes.decompose.rules import Site, find_op, find_rule, with_defaults
from fxmlir.passes.decompose.scatters import Scatter
from fxmlir.passes.decompose.writes import Writes
from fxmlir.torch_internals import OpOverload

_CONJUGATES = ("aten.conj.default", "aten._conj.default")


class _HasGaps(Unsupported):
    """A kernel can compute such a result, but cannot allocate it."""


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    for function in program.graphs(module):
        unprobed = small_sizes.record(function, settings)
        effects.take_inputs_apart(function, settings)
        decomposer = _Decomposer(settings, unprobed)
        if settings.products == "fused":
            decomposer.in_attention = softmaxes.attention_products(function)
        for op in ops.children(function):
            if native.is_native(op.name) and op.name not in (native.PARAMETER, native.ATTRIBUTE):
                with _emitting_for(op, ir.InsertionPoint(op), settings):
                    decomposer.visit(op)
        for op in reversed(decomposer.replaced):
            op.erase()
        erase_dead(function)
        decomposer.writes.erase_overwritten(function)
        for op in () if settings.implicit_fallbacks else ops.children(function):
            policy.refuse_fallback(op, settings)


def accepts(op: ir.Operation, settings: program.Settings) -> bool:
    """Whether `run` replaces an op with primitives. It is tried, and the result thrown away."""
    if not native.is_native(op.name) or native.is_view(op):
        return False
    scratch = ir.Module.create()
    try:
        with _emitting_for(op, ir.InsertionPoint(scratch.body), settings):
            _Decomposer(settings, {}).replacement(op)
    except Unsupported:
        return False
    finally:
        for made in reversed(ops.children(scratch.operation)):
            made.erase()
    return True


@contextlib.contextmanager
def _emitting_for(
    op: ir.Operation, place: ir.InsertionPoint, settings: program.Settings
) -> Iterator[None]:
    tensors = types.tensors_in(types.type_of(op.result))
    device = tensors[0].device if tensors else None
    with place, native.label(op), values.on_device(device), values.with_examples(settings.typical):
        yield


class _Decomposer:
    def __init__(self, settings: program.Settings, unprobed: dict[ir.Value, str]) -> None:
        self.unprobed = unprobed  # the results whose types may not hold at sizes 0 and 1
        self.settings, self.serials, self.writes = settings, itertools.count(), Writes()
        self.known: dict[ir.Value, Any] = {}  # the value, or values, that a tensor or tuple holds
        self.in_attention: set[ir.Value] = set()
        self.replaced: list[ir.Operation] = []
        self.dissolved: set[ir.Value] = set()  # tuples whose op is replaced
        self.updates: list[tuple[ir.Value, Value]] = []  # by the last op, besides its result

    def visit(self, op: ir.Operation) -> None:
        if op.name == native.GETITEM:
            self.take_item(op)
        elif native.is_view(op) and not policy.is_bypassed(op.name, self.settings):
            self.lower_for_its_users(op)
        else:
            try:
                self.replace(op)
            except Unsupported as reason:
                attributes.put(op, native.REASON, str(reason))
                if isinstance(reason, _HasGaps) and native.is_pure(op):
                    self.lower_for_its_users(op)
                self.writes.recent.clear()

    def lower_for_its_users(self, op: ir.Operation) -> None:
        """The op stays, until no user is left that needs its result in memory."""
        with contextlib.suppress(Unsupported):  # then they all read it from there
            policy.admit(op, self.settings)
            if not isinstance(value := self.lower(op), Scatter):
                self.known[op.result] = value

    def take_item(self, op: ir.Operation) -> None:
        source = op.operands[0] if op.operands else None
        items = self.known.get(source)
        item = items[attributes.get(op, "arg1")] if isinstance(items, tuple) else None
        if source in self.dissolved:
            if item is not None:
                self.materialize(op, item)
            self.replaced.append(op)
        elif item is not None:
            self.known[op.result] = item

    def replacement(self, op: ir.Operation) -> Any:
        """The op's value, or values. It changes no op that there is."""
        policy.admit(op, self.settings)
        result_type = types.type_of(op.result)
        if isinstance(result_type, tuple):
            users = [use.owner.operation for use in op.result.uses if not _is_token(use)]
            require(
                all(user.name == native.GETITEM for user in users),
                "its results are used as a tuple",
            )
            for user in users:
                index, item = attributes.get(user, "arg1"), types.type_of(user.result)
                same = isinstance(index, int) and item == result_type[index]
                require(same and (item or not ops.is_used(user.result)), "an item's type differs")
        for tensor in map(types.tensor_of, native.written(op)):
            expanded = any(stride == 0 for _, stride in tensor.runs)
            require(not expanded, "writes to an expanded tensor")
        for tensor in () if _writes_memory(op) else types.tensors_in(result_type):
            if not tensor.is_dense:
                raise _HasGaps("its result has gaps in memory")
        return self.lower(op)

    def replace(self, op: ir.Operation) -> None:
        result = self.replacement(op)
        self.replaced.append(op)
        for target, value in self.updates:
            version = self.writes.add(target, value)
            for use in list(filter(_is_token, op.result.uses)):
                waiting = use.owner.operation  # for this write, and for any that follows
                with ir.InsertionPoint(waiting):
                    tensor = waiting.operands[0]
                    waiting.operands[0] = ops.create(
                        "fx.after", [tensor.type], [tensor, version]
                    ).result
        for use in list(filter(_is_token, op.result.uses)) if self.updates else ():
            use.owner.result.replace_all_uses_with(use.owner.operands[0])
            use.owner.erase()
        if isinstance(result, tuple):
            self.known[op.result] = result
            self.dissolved.add(op.result)
        elif isinstance(result, Scatter):
            op.result.replace_all_uses_with(self.scatter(op, result))
        elif _writes_memory(op):
            op.result.replace_all_uses_with(self.write(op.operands[0], result))
        else:
            self.materialize(op, result)

    def write(self, target: ir.Value, value: Value | Complex) -> ir.Value:
        if isinstance(value, Value):
            return self.writes.add(target, value)
        pairs = self.view("view_as_real", target, complex_numbers.in_pairs(types.tensor_of(target)))
        token = self.writes.add(pairs, value.as_pairs())
        return ops.create("fx.after", [target.type], [target, token]).result

    def scatter(self, op: ir.Operation, scatter: Scatter) -> ir.Value:
        if native.written(op):
            return scatter.into(op.operands[0])
        return scatter.into_copy(types.tensor_of(op.result), next(self.serials))

    def view(self, name: str, tensor: ir.Value, type_: Tensor) -> ir.Value:
        """A native op that is no node of the graph."""
        node = f"{name}_of_{native.name_of(tensor)}_{next(self.serials)}"
        attrs = {native.NODE: node, native.ALIASES: [0], native.MADE_FOR: ""}
        return ops.create(f"aten.{name}.default", [types.to_ir(type_)], [tensor], attrs).result

    def materialize(self, op: ir.Operation, value: Value | Complex) -> None:
        own, type_ = native.IDENTITY in op.attributes, types.tensor_of(op.result)
        attrs = {"identity": native.node_of(op) or str(len(self.known))} if own else {}
        if isinstance(value, Value):
            tensor = ops.create("fx.materialize", [op.result.type], [value.ir], attrs).result
        else:
            stored, parts = types.to_ir(complex_numbers.in_pairs(type_)), value.as_pairs().ir
            with ir.Location.unknown():
                pairs = ops.create("fx.materialize", [stored], [parts], attrs).result
            tensor = self.view("view_as_complex", pairs, type_)
            attributes.put(tensor.owner.operation, native.NODE, native.node_of(op))
        op.result.replace_all_uses_with(tensor)
        self.known[tensor] = value

    def read(self, operand: ir.Value) -> Value | Complex:
        type_ = types.tensor_of(operand)
        if complex_numbers.is_complex(type_):
            plain = self.view("resolve_conj", operand, type_)
            pairs = self.read(self.view("view_as_real", plain, complex_numbers.in_pairs(type_)))
            assert isinstance(pairs, Value)
            return Complex.of_pairs(pairs)
        return values.emit("fx.read", Tensor(type_.shape, type_.dtype), Value(operand))

    def argument(self, op: ir.Operation, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self.argument(op, item) for item in value)
        if isinstance(value, dict):
            require("opaque" not in value, f"takes a {value.get('opaque')}")
        if not isinstance(value, OperandRef):
            return value
        operand = op.operands[value.position]
        type_ = types.type_of(operand)
        if isinstance(type_, SymInt):
            return type_.value
        if _is_host_scalar(operand, op):
            return self.read(operand)  # and whatever computes it stays on the CPU
        if op.name == native.UNIFORM:  # so that a kernel does not name its row of the seeds
            return self.read(operand)
        # A view that is updated in place is read as itself, which shows that the update is safe.
        source = ops.producer(operand)
        if operand in native.written(op) and source is not None and native.is_view(source):
            return self.read(operand) if native.PRIVATE not in op.attributes else self.of(operand)
        return self.of(operand)

    def of(self, tensor: ir.Value) -> Any:
        if tensor not in self.known and (written := self.writes.held_by(tensor)):
            return written
        if tensor not in self.known:
            self.known[tensor] = self.read(tensor)
        return self.known[tensor]

    def type_of(self, value: ir.Value) -> types.Type:
        """A lazy conjugate has none in the IR, since no kernel can be given one."""
        op = ops.producer(value)
        is_lazy = op is not None and op.name in _CONJUGATES and types.type_of(value) is None
        return self.type_of(op.operands[0]) if op and is_lazy else types.type_of(value)

    def device_of(self, op: ir.Operation) -> str:
        """Checks that kernels can hold all that an op touches, and says where they would run."""
        found = list(map(self.type_of, (*op.operands, op.result)))
        require(None not in found, "an operand or the result is neither a plain tensor nor a size")
        tensors = types.tensors_in(tuple(found))
        require(types.tensors_in(found[-1]), "its result is not a tensor")
        symbols = expr.symbols_of(t.value for t in found if isinstance(t, SymInt))
        for tensor in tensors:
            is_known = tensor.dtype.bits or complex_numbers.is_complex(tensor)
            require(is_known, f"{tensor.dtype} is not supported")
            symbols |= tensor.symbols
        unknown = ", ".join(sorted(symbols - self.settings.symbols.keys()))
        require(not unknown, f"no node of the graph gives the size {unknown}")
        device = tensors[-1].device
        beside = all(t.device == device or t.is_host_scalar_on(device) for t in tensors)
        require(beside, "its tensors are on different devices")
        return policy.arithmetic_for(device, self.settings)

    def autocast(self, op: ir.Operation, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments as autocast hands them to the op."""
        device = types.tensors_in(self.type_of(op.result))[-1].device or self.settings.device
        kind = device.partition(":")[0]
        if kind not in self.settings.autocast or native.is_view(op):
            return args, kwargs
        if not op.name.startswith("aten."):  # whose own code must not be run
            target = find_op(native.torch_name(op.name), functional=False)
            require(not torch_internals.has_autocast_rule(target, kind), "has an autocast rule")
            return args, kwargs
        call = probes.Call.of(op, self.settings)
        found = probes.autocast_dtypes(call, kind, self.settings.autocast[kind])
        require(found is not None, "autocast applies to the ops inside it")
        dtypes = iter(found or ())

        def cast(x: Any) -> Any:
            if isinstance(x, tuple):
                return tuple(map(cast, x))
            return x.to(next(dtypes)) if isinstance(x, Value) else x

        return cast(args), {key: cast(x) for key, x in kwargs.items()}

    def lower(self, op: ir.Operation) -> Any:
        if op.result in self.unprobed:
            raise Unsupported(self.unprobed[op.result])
        with faults.contained(op, self.settings):
            return self.in_primitives(op)

    def in_primitives(self, op: ir.Operation) -> Any:
        device, result_type = self.device_of(op), self.type_of(op.result)
        target = find_op(native.torch_name(op.name), functional=bool(native.written(op)))
        named = native.arguments(op)
        places = native.leading(op, named), *named.values()
        args, *rest = given = self.argument(op, places)
        args, kwargs = self.autocast(op, args, dict(zip(named, rest, strict=True)))
        tensors = [x for x in native.leaves((args, *kwargs.values())) if isinstance(x, Value)]
        host_scalars = tuple(x for x in tensors if _is_read_from_host(x, op))
        site = Site(
            result_type,
            device,
            self.settings,
            host_scalars,
            is_in_attention=op.result in self.in_attention,
            used_items=_used_items(op),
            serials=self.serials,
        )
        is_complex = complex_numbers.is_complex((result_type, *map(self.type_of, op.operands)))
        result = _apply(site, target, args, kwargs, is_complex=is_complex)
        is_probed = None not in map(types.type_of, op.operands)
        if op.name.startswith("aten.") and not native.is_view(op) and is_probed:
            # Only now that it is known to be arithmetic is the op itself called.
            call = probes.Call.of(op, self.settings)
            if self.settings.autocast and not is_complex:
                call = call.with_dtypes([x.dtype for x in tensors])
            refusal = probes.refusal(call)
            require(refusal is None, f"eager rejects it with {refusal}")
        pairs = zip(native.leaves(given), native.leaves(places), strict=True)
        operands = {
            id(x): op.operands[at.position] for x, at in pairs if isinstance(at, OperandRef)
        }
        self.updates = [(operands.get(id(old)), new) for old, new in site.updates]
        updated = {target for target, _ in self.updates}
        is_covered = policy.is_in_place(op) or updated == set(native.written(op))
        require(is_covered, "writes to something other than the elements of its first argument")
        in_floats = isinstance(result, Value) and result.dtype.is_float and site.dtype.is_float
        is_stored = policy.is_in_place(op) and isinstance(result, Value)
        if is_stored or (in_floats and str(target) in DECOMPOSITIONS):
            result = result.round_to(site.dtype)
        return _conform(result, result_type)


def _apply(
    site: Site, op: OpOverload, args: Any, kwargs: dict[str, Any], *, is_complex: bool
) -> Any:
    args, kwargs = with_defaults(op, args, kwargs)
    if is_complex:
        return complex_numbers.lower(site, op, args, kwargs)
    rule = products.RULES.get(str(op)) or find_rule(op)
    if str(op) not in DECOMPOSITIONS and rule is not None:
        return rule(site, *args, **kwargs)
    return tracing.lower(site, op, args, kwargs)


def _used_items(op: ir.Operation) -> frozenset[int]:
    items = (user for user in ops.users(op.result) if user.name == native.GETITEM)
    return frozenset(attributes.get(item, "arg1") for item in items if ops.is_used(item.result))


def _is_token(use: ir.OpOperand) -> bool:
    return bool(use.owner.operation.name == "fx.after" and use.operand_number == 1)


def _writes_memory(op: ir.Operation) -> bool:
    return policy.is_in_place(op) and native.PRIVATE not in op.attributes


def _is_host_scalar(operand: ir.Value, user: ir.Operation) -> bool:
    type_, results = types.type_of(operand), types.tensors_in(types.type_of(user.result))
    return isinstance(type_, Tensor) and any(
        type_.is_host_scalar_on(x.device) for x in results[-1:]
    )


def _is_read_from_host(x: Value, user: ir.Operation) -> bool:
    source = ops.producer(x.ir)
    is_read = source is not None and source.name == "fx.read"
    return is_read and _is_host_scalar(x.ir.owner.operands[0], user)


def _conform(result: Any, declared: types.Type) -> Any:
    """Checks a result against its declared type. They differ where shapes are out of date."""
    if isinstance(declared, tuple):
        many = isinstance(result, tuple | list) and len(result) == len(declared)
        require(many, "gives another number of results than its type says")
        return tuple(map(_conform, result, declared))
    if not isinstance(declared, Tensor):
        return None
    if isinstance(result, Complex) and complex_numbers.is_complex(declared):
        part = Tensor(declared.shape, complex_numbers.PARTS[declared.dtype])
        return result.each(lambda x: _conform(x, part))
    if isinstance(result, Scatter):
        return dataclasses.replace(result, base=_conform(result.base, declared))
    if declared.numel == 0:
        return values.full(declared.shape, 0, declared.dtype)
    require(isinstance(result, Value), f"gives no tensor where its type says {declared}")
    result = result.conform(declared.shape)
    same = (result.shape, result.dtype) == (declared.shape, declared.dtype)
    require(same, f"gives {result.type} where its type says {declared}")
    return result
