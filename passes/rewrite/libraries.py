"""Turns products of many rows, and convolutions, into the ops of `fxmlir_library`, on the CPU.

A convolution takes in the residual and the activation that follow it, and works with channels last.
It is written between two copies, to and from that layout:

    relu(conv(x) + r)   ->   contiguous(library.conv2d(channels_last(x), channels_last(r), "relu"))

Copies are values like any other, so `fuse` folds them into whatever is between two convolutions.
One that only undoes another is never made. A network is thus converted only at its edges.

A linear layer takes in only its bias. With an activation, oneDNN leaves its fastest code for AVX2,
and MKL has no post-ops, so that is left to a kernel. oneDNN ignores the strides of a bias, so one
that is not contiguous is copied.
"""

from dataclasses import dataclass, field
from typing import Any

from fxmlir import library_ops
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, F32
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.passes import decompose
from fxmlir.passes.decompose import policy
from fxmlir.passes.rewrite import building, constants
from fxmlir.passes.rewrite.building import Rewriter, Writes
from fxmlir.passes.rewrite.matching import Convolution, Linear

# Native ops that are at least as fast with channels last, and keep that layout.
_KEEP_LAYOUT = frozenset(
    f"aten.{name}"
    for name in (
        *("max_pool2d.default", "avg_pool2d.default", "adaptive_avg_pool2d.default"),
        *("_adaptive_avg_pool2d.default", "upsample_nearest2d.default", "upsample_nearest2d.vec"),
    )
)
_POOL_WITH_INDICES = "aten.max_pool2d_with_indices.default"


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    if settings.device != "cpu" or settings.target_of(None).processor != "cpu":
        return
    for function in program.graphs(module):
        frozen = constants.weights(function) if settings.frozen else set()
        with Rewriter(function, "call-libraries") as rewriter:
            _Caller(rewriter, settings, frozen).rewrite(function)


def _with_channels_last(type_: Tensor) -> Tensor:
    _, channels, height, width = type_.shape
    strides = height * width * channels, 1, width * channels, channels
    return types.strided(type_.shape, type_.dtype, strides, type_.device)


def _lie_alike(a: Tensor, b: Tensor) -> bool:
    return a.runs == b.runs


@dataclass
class _Fused:
    """A convolution with its post-ops."""

    last: ir.Operation
    residual_at: tuple[ir.Operation, int] | None = None  # the add, and which of its operands
    activation: str | None = None
    ops: list[ir.Operation] = field(default_factory=list)


class _Caller:
    def __init__(
        self, rewriter: Rewriter, settings: program.Settings, frozen: set[ir.Value]
    ) -> None:
        self.rewriter, self.settings, self.frozen = rewriter, settings, frozen
        self.converted: dict[ir.Value, ir.Value] = {}  # the same elements, with channels last
        self.in_network: set[ir.Value] = set()  # images that a convolution has had a part in
        self.taken: set[ir.Value] = set()  # the results of post-ops

    def follower(self, op: ir.Operation, packets: Any) -> ir.Operation | None:
        """The one user of an op's result, if that is one of these, and keeps the type."""
        users = list(ops.users(op.result))
        if len(users) != 1 or (name := building.packet(user := users[0])) is None:
            return None
        is_pure = native.is_pure(user) or native.PRIVATE in user.attributes
        both = building.tensors(op.result, user.result)
        keeps = both is not None and (both[0].shape, both[0].dtype) == (
            both[1].shape,
            both[1].dtype,
        )
        is_free = user.result not in self.taken and not policy.is_bypassed(user.name, self.settings)
        return user if name.removesuffix("_") in packets and is_pure and keeps and is_free else None

    def post_ops(self, conv: Convolution, writes: Writes) -> _Fused:
        def can_wait_for(op: ir.Operation) -> bool:
            return not any(writes.change(x, conv.op, op) for x in conv.op.operands)

        found = _Fused(conv.op)
        add = self.follower(conv.op, {"add"})
        if add and attributes.get(add, "alpha", 1) == 1 and can_wait_for(add):
            terms = building.tensors(*add.operands) or []
            if len(terms) == 2 and (terms[0].shape, terms[0].dtype) == (
                terms[1].shape,
                terms[1].dtype,
            ):
                found = _Fused(add, (add, int(add.operands[0] == conv.op.result)), ops=[conv.op])
        allowed = {"relu"} if found.residual_at else library_ops.ACTIVATIONS
        activation = self.follower(found.last, allowed)
        residual = [found.last.operands[found.residual_at[1]]] if found.residual_at else []
        is_steady = activation and not any(
            writes.change(x, found.last, activation) for x in residual
        )
        if activation and is_steady and can_wait_for(activation):
            found.activation = str(building.packet(activation)).removesuffix("_")
            found.ops.append(found.last)
            found.last = activation
        self.taken.update(op.result for op in (*found.ops, found.last))
        return found

    def channels_last(self, x: ir.Value) -> ir.Value:
        wanted = _with_channels_last(type_ := types.tensor_of(x))
        if x not in self.converted and not _lie_alike(type_, wanted):
            self.converted[x] = self.rewriter.copy(x, wanted, "channels_last")
        return self.converted.get(x, x)

    def replace(self, op: ir.Operation, image: ir.Value) -> None:
        """With an op's result, which has channels last."""
        wanted, result = types.tensor_of(op.result), image
        if not _lie_alike(types.tensor_of(image), wanted):
            self.rewriter.record(image.owner.operation)
            result = self.rewriter.copy(image, wanted, "contiguous")
            self.converted[result] = image
        self.in_network.add(result)
        self.rewriter.replace(op, result)

    def can_replace(self, op: ir.Operation) -> bool:
        type_ = types.type_of(op.result)
        if not isinstance(type_, Tensor) or len(type_.shape) != 4:
            return False
        return building.is_contiguous(type_) or _lie_alike(type_, _with_channels_last(type_))

    def convolution(self, op: ir.Operation, fused: _Fused) -> None:
        conv = Convolution.match(op, self.settings)  # again, since its operands may be new
        assert conv is not None
        with self.rewriter.in_place_of(fused.last):
            residual = None
            if fused.residual_at is not None:
                residual = self.channels_last(fused.residual_at[0].operands[fused.residual_at[1]])
            image = self.rewriter.call(
                native.LIBRARY_CONV2D,
                "convolution",
                _with_channels_last(types.tensor_of(fused.last.result)),
                [self.channels_last(conv.x), conv.weight],
                bias=conv.bias and self.rewriter.contiguous(conv.bias, "bias"),
                residual=residual,
                activation=fused.activation,
                frozen=conv.weight in self.frozen,
                **conv.options,
            )
            self.replace(fused.last, image)
        for absorbed in reversed(fused.ops):
            absorbed.erase()

    def pool(self, op: ir.Operation) -> None:
        last, name = op, op.name
        if name == _POOL_WITH_INDICES:
            used = [user for user in ops.users(op.result) if ops.is_used(user.result)]
            if len(used) != 1 or attributes.get(used[0], "arg1") != 0:
                return
            last, name = used[0], "aten.max_pool2d.default"
        if len(op.operands) == 1 and self.can_replace(last):
            with self.rewriter.in_place_of(last), ir.InsertionPoint(op):
                type_ = _with_channels_last(types.tensor_of(last.result))
                operands = [self.channels_last(op.operands[0])]
                image = self.rewriter.call(name, "pooled", type_, operands, **native.arguments(op))
                self.replace(last, image)

    def linear(self, op: ir.Operation) -> None:
        linear = Linear.match(op, self.settings)
        if linear is None or (type_ := types.tensor_of(op.result)).dtype is not F32:
            return
        if not decompose.accepts(op, self.settings):
            with self.rewriter.in_place_of(op):
                weight = linear.rows_of_weight(self.rewriter)
                bias = [self.rewriter.contiguous(x, "bias") for x in linear.parameters[1:]]
                operands, frozen = [linear.x, weight, *bias], weight in self.frozen
                made = self.rewriter.call(native.LIBRARY_LINEAR, "", type_, operands, frozen=frozen)
                self.rewriter.replace(op, made)

    def rewrite(self, function: ir.Operation) -> None:
        body, writes = ops.children(function), Writes(function)
        due: dict[ir.Value, tuple[ir.Operation, _Fused]] = {}  # by the result of the last op
        for op in reversed(body):  # of two that meet in an add, the later one takes it
            conv = Convolution.match(op, self.settings)
            if conv and self.can_replace(op) and types.tensor_of(op.result).dtype in (F32, BF16):
                fused = self.post_ops(conv, writes)
                if self.can_replace(fused.last):
                    due[fused.last.result] = op, fused
        # A pool's item goes with the pool, so it is known by now what each op was.
        for op, name, results in [(op, op.name, list(op.results)) for op in body]:
            if name == native.GETITEM or not results:
                continue
            if results[0] in due:
                self.convolution(*due.pop(results[0]))
            elif self.in_network.isdisjoint(op.operands):
                self.linear(op)
            elif name in (*_KEEP_LAYOUT, _POOL_WITH_INDICES):
                if not policy.is_bypassed(name, self.settings):
                    self.pool(op)
            else:
                self.in_network.update(results if self.can_replace(op) else ())
                self.linear(op)
