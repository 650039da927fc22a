"""Computes a linear layer and the cross-entropy of its logits in blocks of rows.

A language model's logits are its largest tensor, and a backward pass would keep them. Here each
block's gradient is taken at once, while its logits are there, so nothing is computed twice:

    for each block of rows:
        logits = linear(x[block], weight, bias)
        loss += cross_entropy(logits, target[block])
        slopes = softmax(logits) - one_hot(target[block])
        grad_x[block] = slopes @ weight
        grad_weight += slopes.T @ x[block]

The backward pass only scales those. `matching` puts this into Dynamo's graph, and AOTAutograd
then traces through it.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@dataclasses.dataclass(frozen=True)
class _Loss:
    dtype: torch.dtype  # of the logits, as the loss takes them
    ignore_index: int
    label_smoothing: float
    blocks: int

    def of_block(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and its gradient."""
        logs = logits.to(self.dtype).log_softmax(-1)
        counts = (target != self.ignore_index)[:, None]
        classes = logs.shape[1]
        labels = torch.arange(classes, device=logs.device)
        checked = labels.gather(0, torch.where(counts[:, 0], target, 0))
        is_wanted = labels == checked[:, None]
        losses = -torch.where(is_wanted, logs, 0).sum(1, keepdim=True)  # a gather would store them
        wanted = is_wanted.to(self.dtype)
        smoothing = self.label_smoothing
        if smoothing:
            losses = (1 - smoothing) * losses - smoothing * logs.mean(1, keepdim=True)
            wanted = (1 - smoothing) * wanted + smoothing / classes
        # In eager too, a row that is ignored has no loss, and its NaN reaches the gradient.
        slopes = (logs.exp() - wanted) * counts
        return torch.where(counts, losses, 0)[:, 0], slopes.to(logits.dtype)

    def row_blocks(self, rows: Any) -> Iterator[tuple[Any, Any]]:
        length = rows // self.blocks
        for number in range(self.blocks):
            is_last = number == self.blocks - 1
            yield number * length, rows - number * length if is_last else length


class _InBlocks(torch.autograd.Function):
    """Gives each row's loss, or with `adds_up` their sum."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        loss: _Loss,
        adds_up: bool,
    ) -> Tensor:
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        losses = []
        grads_x = []
        grad_weight: Any = None
        grad_bias: Any = None
        for start, length in loss.row_blocks(x.shape[0]):
            rows = x.narrow(0, start, length)
            logits = functional.linear(rows, weight, bias)
            found, slopes = loss.of_block(logits, target.narrow(0, start, length))
            losses.append(found)
            if needs_x:
                grads_x.append(slopes @ weight)
            if needs_weight:
                grad_weight = _add(grad_weight, slopes.T @ rows)
            if needs_bias:
                grad_bias = _add(grad_bias, slopes.sum(0, dtype=_widened(slopes.dtype)))
        ctx.save_for_backward(torch.cat(grads_x) if grads_x else None, grad_weight, grad_bias)
        each = torch.cat(losses)
        return each.sum() if adds_up else each

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        scale = grad[:, None] if grad.ndim else grad
        return *(None if x is None else x * scale for x in ctx.saved_tensors), None, None, None


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    return term.to(_widened(term.dtype)) if total is None else total + term


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, reduction: str, *how: Any
) -> Tensor:
    """Takes the place of both ops. Its operands have the dtype of the product."""
    loss = _Loss(*how)
    rows = x.reshape(-1, x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        found: Tensor = _InBlocks.apply(
            rows, weight, bias, target.reshape(-1), loss, reduction != "none"
        )
    if reduction == "none":
        return found.reshape(target.shape)
    return found / (target != loss.ignore_index).sum() if reduction == "mean" else found
