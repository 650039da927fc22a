"""The ATen ops that read a value back from a GPU, which no CUDA graph can capture.

An op whose result has a size that depends on data is a host step, and so is not among these. Torch
has no tag for the rest. One that is missing here makes its capture fail, at the cost of a warning.
"""

import torch
from torch.fx import Node

from fxmlir.frontend import effects
from fxmlir.torch_internals import OpOverload

# Factorisations read their solver's status, and the others a count, a range or a length.
_ALWAYS = frozenset(
    {
        *("cholesky", "cholesky_inverse", "cholesky_solve", "inverse", "pinverse", "svd", "qr"),
        *("lu_solve", "_lu_with_info", "geqrf", "orgqr", "ormqr", "triangular_solve"),
        *("det", "logdet", "slogdet", "matrix_exp", "matrix_power", "nuclear_norm"),
        *("quantile", "nanquantile", "cov", "corrcoef", "isin", "mode", "istft"),
        *("ctc_loss", "_ctc_loss", "_ctc_loss_backward", "embedding_renorm_"),
    }
)
_PLAIN_LINALG = frozenset({"vector_norm", "vecdot", "cross", "matmul", "multi_dot", "diagonal"})
# These take a scalar out of a tensor.
_WITH_TENSOR_VALUE = frozenset({"masked_fill", "index_fill"})


def _has_mask(indices: object) -> bool:
    nodes = [index for index in indices if index] if isinstance(indices, list | tuple) else []
    return any(node.meta["val"].dtype in (torch.bool, torch.uint8) for node in nodes)


def may_wait(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    name = effects.name_of(node.target)
    named = effects.named_arguments(node)
    if "linalg_" in name:
        return name.partition("linalg_")[2] not in _PLAIN_LINALG
    if name.rstrip("_") in _WITH_TENSOR_VALUE:
        return isinstance(named.get("value"), Node)
    if "index_put" in name:
        return _has_mask(named.get("indices"))
    if name == "histc":
        return bool(named.get("min", 0) == named.get("max", 0))
    return name in _ALWAYS
