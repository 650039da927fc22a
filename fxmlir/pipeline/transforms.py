"""fxmlir's own transforms."""

import functools
import warnings
from collections.abc import Callable

from torch.fx import GraphModule

from fxmlir import freezing
from fxmlir import options as option_parsing
from fxmlir.driver import Compilation, unfrozen_patterns
from fxmlir.freezing import folding
from fxmlir.frontend import effects, modes
from fxmlir.options import Options
from fxmlir.pipeline.config import Stage, TransformConfig
from fxmlir.pipeline.registry import TRANSFORMS, Transform
from fxmlir.report import REPORT, Report, TransformInfo
from fxmlir.runtime.module import original, preconditions
from fxmlir.runtime.plan import replay
from fxmlir.torch_internals import OpOverload

FUSION = "mlir_elementwise_fusion"
Result = tuple[GraphModule, TransformInfo]


class Config(Options, TransformConfig, frozen=True):
    """Each of our transforms takes every option of `fuse`, and reads those that concern it."""


class UsersConfig(Config, frozen=True):
    """That of a registered pattern or pass."""

    stage: Stage = "pattern_matcher"


def _mark_constants(
    compilation: Compilation, root: GraphModule, path: str, options: Options
) -> folding.Marked:
    return compilation.rewrite(root, path, "fold-constants", options, lambda _: True)


def _freeze(
    compilation: Compilation, root: GraphModule, path: str, options: Options
) -> tuple[GraphModule, Report]:
    folding.require_weights(root, "freeze=True")
    unfrozen = unfrozen_patterns(root, options)
    for pattern in unfrozen:
        if not folding.unfrozen(root, [pattern]):
            warnings.warn(f"unfrozen: {pattern!r} matches no weight of the graph", stacklevel=2)
    if not path:
        original.note_unfrozen(root)
    compilation.rewrite(root, path, "freeze", options, lambda _: True)
    marked = _mark_constants(compilation, root, path, options).get(path, ())
    frozen, report = freezing.freeze(compilation.export(root, path), marked, unfrozen)
    frozen.meta.pop(original.KEY, None)  # those ops read the weights that are gone
    return frozen, report


def fuse(compilation: Compilation, root: GraphModule, path: str, options: Options) -> Result:
    weights = Report()
    training = Report(training_nodes=modes.training_nodes(root))
    assumed = preconditions.with_those_of_graph(root)
    if options.freeze:
        root, weights = _freeze(compilation, root, path, options)
    may_split = functools.partial(_mentions, ("_foreach_", "dropout"))
    compilation.rewrite(root, path, "split-ops", options, may_split)
    fused, report = compilation.fuse(root, path, options, weights + training)
    fused.meta[REPORT] = report
    fused.meta[preconditions.KEY] = assumed
    fused.meta[option_parsing.KEY] = options.portable
    if options.cuda_graphs:
        fused.meta[replay.ENABLED] = True
    return fused, TransformInfo(num_matches=len(report.calls), report=report)


def _mentions(parts: tuple[str, ...], root: GraphModule) -> bool:
    targets = {node.target for node in root.graph.nodes if "val" in node.meta}
    present = {effects.name_of(target) for target in targets if isinstance(target, OpOverload)}
    return any(part in packet for part in parts for packet in present)


def _matches(marked: folding.Marked) -> TransformInfo:
    count = sum(map(len, marked.values()))
    return TransformInfo(num_matches=count, is_clean=True, has_valid_shapes=True)


def _rewrite(
    name: str,
    needs: tuple[str, ...],
    compilation: Compilation,
    root: GraphModule,
    path: str,
    config: Config,
) -> Result:
    """`needs` has a part of the name of each op that can start a match."""
    may_match = functools.partial(_mentions, needs)
    return root, _matches(compilation.rewrite(root, path, name, config, may_match))


def _fold_constants(
    compilation: Compilation, root: GraphModule, path: str, config: Config
) -> Result:
    folding.require_weights(root, "fold_constants")
    marked = _mark_constants(compilation, root, path, config)
    if any(marked.values()):
        root = folding.fold(compilation.export(root, path), path, marked)
    return root, _matches(marked)


_OURS: dict[str, Callable[..., Result]] = {
    "fold_repeated_kv": functools.partial(
        _rewrite, "fold-repeated-kv", ("matmul", "bmm", "attention")
    ),
    "share_attention_masks": functools.partial(_rewrite, "share-masks", ("dot_product_attention",)),
    "fuse_addmm": functools.partial(_rewrite, "fuse-addmm", ("mm", "matmul", "linear")),
    "reinplace_scatters": functools.partial(_rewrite, "reinplace", ("copy_",)),
    "fold_constants": _fold_constants,
    FUSION: fuse,
}
for _name, _function in _OURS.items():
    TRANSFORMS[_name] = Transform(
        _function, Config, is_ours=True, works_on_ir=True, takes_options=True
    )
