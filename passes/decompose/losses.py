"""Rules for the losses whose operands eager checks, which PyTorch's decompositions leave out."""

from typing import Any

from fxmlir.dialects.core.dtypes import I32
from fxmlir.dialects.fx.values import Value, apply, checked, iota, position, where
from fxmlir.passes.decompose.rules import Site, at_least_1d, rule

_NO_REDUCTION, _MEAN = 0, 1
_LEAST_LOG = -100


def _probability(x: Value) -> Value:
    wide = x.widen()
    return checked(x, (wide >= 0) & (wide <= 1), "domain")


@rule("binary_cross_entropy")
def binary_cross_entropy(
    site: Site, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    x = _probability(x).widen()
    target = _probability(target).widen()
    if_false = apply("max", apply("log1p", -x), _LEAST_LOG)
    if_true = apply("max", apply("log", x), _LEAST_LOG)
    loss = (target - 1) * if_false - target * if_true
    if weight is not None:
        loss = loss * weight.to(loss.dtype)
    if reduction != _NO_REDUCTION:
        count = loss.type.numel if reduction == _MEAN else 1
        loss = loss.reduce("sum", range(loss.rank)) / count
    return loss.round_to(site.dtype).reshape(site.shape)


@rule("multilabel_margin_loss_forward")
def multilabel_margin_loss(site: Site, x: Value, target: Value, reduction: int) -> Any:
    """A row's labels end at its first -1, and eager checks those after it too.

    Values are indexed by row, label and class. Torch 2.11's decomposition misses the end.
    """
    classes = at_least_1d(x).shape[-1]
    rows = x.shape[0] if x.rank == 2 else 1
    scores = x.widen().reshape((rows, 1, classes))
    labels = checked(target, (target >= -1) & (target < classes), "index")
    labels = labels.reshape((rows, classes, 1))
    slot = iota((classes, 1), position(0))
    counts = slot < where(labels < 0, slot, classes).reduce("min", [1])
    is_label = counts & labels.eq(iota((classes,), position(0)))
    is_target = is_label.to(I32).reduce("max", [1]) > 0
    margins = 1 - where(is_label, scores, 0).reduce("sum", [2]) + scores
    loss = where(counts & ~is_target & (margins > 0), margins, 0).reduce("sum", [1, 2]) / classes
    if reduction != _NO_REDUCTION:
        loss = loss.reduce("sum", [0]) / (rows if reduction == _MEAN else 1)
    return loss.round_to(x.dtype).reshape(site.shape), is_target.to(x.dtype).reshape(target.shape)
