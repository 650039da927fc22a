"""Moves work onto weights that will not change, for `fold-constants` to do once.

    batch_norm(conv(x, w, b))         ->  conv(x, w * s, (b - mean) * s + beta)
    linear(x, a), linear(x, b)        ->  the two parts of linear(x, cat([a, b]))
    x @ w                             ->  linear(x, contiguous(w.T))
    linear(x, w), under autocast      ->  linear(x, w.to(bfloat16))
    depthwise(x, w)                   ->  depthwise(x, w with its channels innermost), on a CPU
    linear(x, w)                      ->  linear(x, unpack_panels(pack_panels(w))), on a CPU

Here `s = gamma / sqrt(variance + eps)`, in float32 at least. A layer in float16 keeps its batch
norm, since `w * s` can overflow or underflow there.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F16, F32
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.passes.decompose import convolutions, policy
from fxmlir.passes.rewrite import building, constants, joining, matching, panels
from fxmlir.passes.rewrite.building import Rewriter
from fxmlir.passes.rewrite.joining import Joiner
from fxmlir.passes.rewrite.matching import Convolution, Linear

_BATCH_NORMS = ("aten.batch_norm.default", "aten._native_batch_norm_legit_no_training.default")


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    for function in program.graphs(module):
        for step in (
            _read_inner_tensors_once,
            _fold_batch_norms,
            _merge_linears,
            _cast_weights,
            _transpose_filters,
            panels.pack,
        ):
            with Rewriter(function, "freeze") as rewriter:
                step(rewriter, function, settings)


def _read_inner_tensors_once(
    rewriter: Rewriter, function: ir.Operation, settings: program.Settings
) -> None:
    """Export reads a tied weight's codes again for each layer that has it."""
    fixed = constants.fixed(function)
    first: dict[tuple[ir.Value, str], ir.Value] = {}
    for op in ops.children(function):
        if op.name == native.INNER_TENSOR and op.result in fixed:
            key = op.operands[0], attributes.get(op, "attr")
            if first.setdefault(key, op.result) != op.result:
                op.result.replace_all_uses_with(first[key])
                op.erase()


def _normalised(norm: ir.Operation) -> ir.Operation | None:
    """The op that gives a batch norm's result, if nothing needs its statistics."""
    if not isinstance(types.type_of(norm.result), tuple):
        return norm
    used = [user for user in ops.users(norm.result) if any(map(ops.is_used, user.results))]
    return used[0] if len(used) == 1 and attributes.get(used[0], "arg1") == 0 else None


def _scaled_parameters(
    rewriter: Rewriter, layer: Linear | Convolution, norm: dict[str, Any]
) -> list[ir.Value]:
    weight = layer.rows_of_weight(rewriter) if isinstance(layer, Linear) else layer.weight
    old = types.tensor_of(weight)
    vector = Tensor(old.shape[:1], old.dtype.widened, device=old.device)

    def make(name: str, type_: Tensor, *operands: ir.Value, **attrs: Any) -> ir.Value:
        return rewriter.make(name, "folded", type_, operands, **attrs)

    def converted(x: ir.Value, like: Tensor) -> ir.Value:
        type_, layout = types.tensor_of(x), {"torch": "contiguous_format"}
        result = Tensor(type_.shape, like.dtype, device=type_.device)
        return make("_to_copy.default", result, x, dtype=like.dtype, memory_format=layout)

    mean, variance = (converted(norm[key], vector) for key in ("running_mean", "running_var"))
    scale = make("rsqrt.default", vector, make("add.Tensor", vector, variance, other=norm["eps"]))
    if norm["weight"] is not None:
        scale = make("mul.Tensor", vector, scale, converted(norm["weight"], vector))
    bias = make("neg.default", vector, mean)
    if layer.bias is not None:
        bias = make("add.Tensor", vector, bias, converted(layer.bias, vector))
    bias = make("mul.Tensor", vector, bias, scale)
    if norm["bias"] is not None:
        bias = make("add.Tensor", vector, bias, converted(norm["bias"], vector))
    column = rewriter.reshape(scale, (old.shape[0], *[1] * (len(old.shape) - 1)), "folded")
    wide = converted(weight, vector)
    return [
        converted(make("mul.Tensor", types.tensor_of(wide), wide, column), old),
        converted(bias, old),
    ]


def _fold_batch_norms(
    rewriter: Rewriter, function: ir.Operation, settings: program.Settings
) -> None:
    fixed = constants.fixed(function)
    for op in [op for op in ops.children(function) if op.name in _BATCH_NORMS]:
        source, last = ops.producer(op.operands[0]), _normalised(op)
        if not (source and last and native.is_pure(op)) or policy.is_bypassed(op.name, settings):
            continue
        layer = Convolution.match(source, settings) or Linear.match(source, settings)
        norm, result = matching.arguments(op), types.type_of(last.result)
        if layer is None or norm.get("training") or not building.has_one_user(source.result):
            continue
        made = types.tensor_of(source.result)
        has_channels = isinstance(layer, Convolution) or len(made.shape) == 2
        is_fixed = all(x in fixed for x in (*layer.parameters, *list(op.operands)[1:]))
        if not (has_channels and is_fixed and isinstance(result, Tensor)):
            continue
        if (result.runs, result.dtype) != (made.runs, made.dtype) or norm["running_var"] is None:
            continue
        if made.dtype is F16:
            continue
        with rewriter.in_place_of(last), ir.InsertionPoint(source):
            for value in list(op.operands)[1:]:
                rewriter.hoist(value, source)
            operands = [layer.x, *_scaled_parameters(rewriter, layer, norm)]
            if isinstance(layer, Linear):
                folded = rewriter.make("linear.default", "", made, operands)
            else:
                folded = rewriter.make(layer.name, "", made, operands, **layer.options)
            rewriter.replace(last, folded)


def _joined(rewriter: Rewriter, pieces: Sequence[ir.Value], role: str) -> ir.Value:
    first, *others = found = [types.tensor_of(piece) for piece in pieces]
    type_ = Tensor(
        (sum(t.shape[0] for t in found), *first.shape[1:]), first.dtype, device=first.device
    )
    if not others:
        return pieces[0] if building.is_contiguous(first) else rewriter.copy(pieces[0], type_, role)
    listed = [OperandRef(at) for at in range(len(pieces))]
    return rewriter.make("cat.default", role, type_, pieces, tensors=listed)


def _columns(layer: Linear) -> int:
    return joining.LAST if layer.is_transposed else joining.FIRST


def _merged_weight(rewriter: Rewriter, layers: Sequence[Linear], joiner: Joiner) -> ir.Value:
    first = layers[0]
    if first.weight in joiner.fixed:
        return _joined(rewriter, [layer.rows_of_weight(rewriter) for layer in layers], "weights")
    weight = joiner.join(rewriter, [layer.weight for layer in layers], _columns(first))
    return replace(first, weight=weight).rows_of_weight(rewriter)


def _merge(rewriter: Rewriter, layers: Sequence[Linear], joiner: Joiner) -> None:
    first, results = layers[0], [types.tensor_of(layer.op.result) for layer in layers]
    with rewriter.in_place_of(first.op):
        for value in (value for layer in layers for value in layer.parameters):
            rewriter.hoist(value, first.op)
        operands = [first.x, _merged_weight(rewriter, layers, joiner)]
        if first.bias is not None:
            operands.append(_joined(rewriter, [x.parameters[1] for x in layers], "biases"))
        shape = (*results[0].shape[:-1], sum(result.shape[-1] for result in results))
        whole = replace(results[0], shape=shape, layout=None)
        merged = rewriter.make("linear.default", "merged", whole, operands)
        if len(layers) == 1:
            rewriter.replace(first.op, merged)
            return
    start: expr.Size = 0
    for layer, result in zip(layers, results, strict=True):
        with rewriter.in_place_of(layer.op):
            type_ = types.strided(result.shape, result.dtype, whole.strides, result.device)
            bounds = {"dim": -1, "start": start, "end": (start := start + result.shape[-1])}
            part = rewriter.make(
                "slice.Tensor", "part", type_, [merged], **bounds, **building.IS_VIEW
            )
            rewriter.replace(layer.op, rewriter.copy(part, replace(result, layout=None), "whole"))


def _input_of(layer: Linear) -> tuple[ir.Value, types.Shape]:
    """AOTAutograd gives each `mm` a view of its own."""
    x = layer.x
    while (
        (view := ops.producer(x)) is not None and native.is_view(view) and building.is_reshape(view)
    ):
        x = view.operands[0]
    return x, types.tensor_of(layer.x).shape


def _merge_linears(rewriter: Rewriter, function: ir.Operation, settings: program.Settings) -> None:
    """A weight that has other users is left alone, since it would then be held twice."""
    fixed: Container[ir.Value] = constants.fixed(function)
    joiner = Joiner(fixed, constants.of_weights(function))
    writes, body = building.Writes(function), ops.children(function)
    layers = [x for op in body if (x := Linear.match(op, settings)) and op.result not in fixed]
    uses = Counter(layer.weight for layer in layers)
    sharing: dict[Any, list[Linear]] = defaultdict(list)
    for layer in layers:
        is_own = uses[layer.weight] == 1 and building.has_one_user(layer.weight)
        if not is_own or (layer.bias is not None and layer.bias not in fixed):
            continue
        if form := "plain" if layer.weight in fixed else joiner.form(layer.weight, _columns(layer)):
            held_as = tuple(types.tensor_of(x).dtype for x in layer.parameters)
            group = sharing[_input_of(layer), held_as, form]
            group += [] if group and writes.change(layer.x, group[0].op, layer.op) else [layer]
    for group in sharing.values():
        if len(group) > 1 or (group[0].is_transposed and group[0].weight in fixed):
            # Again, since an earlier merge may have replaced their input.
            layers = [x for layer in group if (x := Linear.match(layer.op, settings))]
            _merge(rewriter, layers, joiner)


def _cast_weights(rewriter: Rewriter, function: ir.Operation, settings: program.Settings) -> None:
    """It comes after the folding, which is thus done in float32, and rounded once."""
    fixed = constants.fixed(function) if settings.autocast else set()
    casts: dict[ir.Value, ir.Value] = {}
    for op in ops.children(function):
        is_product = policy.family(op.name) in ("matrix product", "convolution")
        if not is_product or policy.is_bypassed(op.name, settings):
            continue
        places = [at for at, x in enumerate(op.operands) if x in fixed]
        places = [at for at in places if types.tensor_of(op.operands[at]).dtype is F32]
        if not places or op.result in fixed or not matching.is_autocast(op, settings):
            continue
        dtype = types.tensor_of(op.result).dtype
        for at in places:
            if (weight := op.operands[at]) not in casts:
                narrow = replace(types.tensor_of(weight), dtype=dtype)
                narrow = narrow if narrow.is_dense else replace(narrow, layout=None)
                form = "preserve_format" if narrow.layout else "contiguous_format"
                arguments = {"dtype": dtype, "memory_format": {"torch": form}}
                with rewriter.in_place_of(op):
                    made = rewriter.make("_to_copy.default", "cast", narrow, [weight], **arguments)
                casts[weight] = made
            op.operands[at] = casts[weight]
        rewriter.record_change(op)


def _transpose_filters(
    rewriter: Rewriter, function: ir.Operation, settings: program.Settings
) -> None:
    """A depthwise convolution's vectors run along its channels."""
    fixed = constants.fixed(function)
    for op in ops.children(function):
        layer = Convolution.match(op, settings)
        if layer is None or layer.weight not in fixed or not building.has_one_user(layer.weight):
            continue
        weight = types.tensor_of(layer.weight)
        is_depthwise = convolutions.is_depthwise(weight.shape, layer.options["groups"])
        is_done = weight.shape[0] == 1 or weight.strides[0] == 1
        if is_done or not is_depthwise or settings.target_of(weight.device).arithmetic != "cpu":
            continue
        last = len(weight.shape) - 1
        with rewriter.in_place_of(op):
            taps = rewriter.permute(layer.weight, [*range(1, last + 1), 0], "taps")
            taps = rewriter.contiguous(taps, "taps")
            op.operands[1] = rewriter.permute(taps, [last, *range(last)], "filters")
        rewriter.record_change(op)
