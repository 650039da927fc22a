"""Rules for the losses whose operands eager checks, which PyTorch's decompositions leave out."""

from typing import Any

import torch

from fxmlir.dialects.values import Value, checked
from fxmlir.passes.decompose import tracing
from fxmlir.passes.decompose.rules import Site, at_least_1d, rule

aten = torch.ops.aten


def _probability(x: Value) -> Value:
    wide = x.widen()
    return checked(x, (wide >= 0) & (wide <= 1), "domain")


@rule("binary_cross_entropy")
def binary_cross_entropy(site: Site, x: Value, target: Value, *rest: Any) -> Any:
    args = _probability(x), _probability(target), *rest
    return tracing.lower(site, aten.binary_cross_entropy.default, args, {})


@rule("multilabel_margin_loss_forward")
def multilabel_margin_loss(site: Site, x: Value, target: Value, reduction: int) -> Any:
    """The labels after the -1 that ends a row are checked too."""
    labels = checked(target, (target >= -1) & (target < at_least_1d(x).shape[-1]), "index")
    args = x, labels, reduction
    return tracing.lower(site, aten.multilabel_margin_loss_forward.default, args, {})
