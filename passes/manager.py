"""The table of passes, and running them under MLIR's pass manager.

A pass is named as in MLIR's pipeline text: `fuse`, `fuse{numerics=fast}` or `func.func(cse)`. A
name that is not in the table is upstream's, as is everything in a nested pipeline. `schedule` is a
pipeline: it stands for other passes of the table.
"""

import difflib
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects import plan
from fxmlir.dialects.core import attributes, errors, ops, target
from fxmlir.dialects.core.bindings import ir, passmanager
from fxmlir.dialects.core.errors import CompileError, PassError


@dataclass(frozen=True)
class Pass:
    summary: str
    module: str | None = None  # holds `run(module)`; None for an upstream pass
    options: tuple[str, ...] = ()
    function: Callable[[ir.Operation], None] | None = None  # a user's, in place of `module`
    file: str | None = None  # that defines a user's
    steps: tuple[str, ...] = ()  # a pipeline's passes. The first of them takes its options.
    only_outlines: bool = False  # if so and it adds no function, there is nothing to report


_SCHEDULE = {
    "lower-to-loops": Pass(
        "lower each kernel to loop nests for its target", "schedule.lower_to_loops", ("target",)
    ),
    "unroll-short-axes": Pass(
        "unroll the axes that are too short for vectors", "schedule.loop.unroll_short_axes"
    ),
    "merge-axes": Pass("merge the axes that always step together", "schedule.loop.merge_axes"),
    "split-concatenations": Pass(
        "give each piece of a concatenation a nest", "schedule.loop.split_concatenations"
    ),
    "merge-into-tables": Pass(
        "merge nests that differ only in their tensors", "schedule.loop.merge_into_tables"
    ),
    "split-reductions": Pass(
        "split long reductions into chunks and phases", "schedule.loop.split_reductions"
    ),
    "online-softmax": Pass(
        "take a long softmax's maximum and sum in one loop", "schedule.loop.online_softmax"
    ),
    "join-short-rows": Pass(
        "join a CPU's rows that end within a vector", "schedule.loop.cpu.join_short_rows"
    ),
    "unroll-and-jam": Pass(
        "unroll a CPU's transposes, narrow sums, windows and short rows",
        "schedule.loop.cpu.unroll_and_jam",
    ),
    "stream-tensors": Pass(
        "choose a CPU's prefetches and non-temporal stores", "schedule.loop.cpu.stream_tensors"
    ),
    "cache-values": Pass(
        "choose the values that a CPU computes only once", "schedule.loop.cpu.cache_values"
    ),
    "choose-vectors": Pass(
        "choose a CPU's strips, lanes and tails", "schedule.loop.cpu.choose_vectors"
    ),
    "choose-block-lanes": Pass(
        "choose the vectors with which a CPU stages and stores blocks",
        "schedule.choose_block_lanes",
    ),
    "choose-tiles": Pass("choose a GPU's tiles", "schedule.loop.gpu.choose_tiles"),
    "cascade-sums": Pass(
        "give long float32 sums a second accumulator", "schedule.loop.cascade_sums"
    ),
    "reuse-inputs": Pass(
        "find the inputs that a CPU kernel's results may overwrite",
        "schedule.loop.cpu.reuse_inputs",
    ),
}
PASSES = {
    "effects": Pass("make mutation and aliasing explicit in SSA", "effects"),
    "fold-repeated-kv": Pass("fold repeated KV heads into attention", "rewrite.repeated_kv"),
    "fuse-addmm": Pass("turn a matrix product and an add into addmm", "rewrite.addmm"),
    "share-masks": Pass("convert a mask once for all attention ops", "rewrite.masks"),
    "reinplace": Pass("scatter into an input instead of into a copy of it", "rewrite.reinplace"),
    "freeze": Pass(
        "fold batch norms into weights, and merge products of one input", "rewrite.freezing"
    ),
    "split-ops": Pass("write list ops and dropout as the ops they run", "rewrite.splitting"),
    "fold-constants": Pass("mark what depends only on weights", "rewrite.constants"),
    "form-tables": Pass(
        "write once the ops that many tensors all go through", "tables", only_outlines=True
    ),
    "decompose": Pass(
        "rewrite ATen ops into fx primitives",
        "decompose",
        ("bypass-ops", "implicit-fallbacks", "products", "target"),
    ),
    "canonicalize": Pass("apply exact simplifications and drop dead code", "canonicalize"),
    "cse": Pass("merge equal pure ops (upstream)"),
    "fuse": Pass(
        "group primitives and outline each group as a kernel", "fuse", ("numerics", "target")
    ),
    "insert-checks": Pass("add ops that check what the types assume of a call", "insert_checks"),
    "schedule": Pass(
        "take each kernel to kernel form: the passes from lower-to-loops to reuse-inputs",
        "schedule",
        ("target",),
        steps=tuple(_SCHEDULE),
    ),
    **_SCHEDULE,
    "plan": Pass("list the steps between kernels, and gather them into native runs", "plan"),
    "plan-memory": Pass("lay out the arena of each native run", "plan.memory"),
}
PLAN_PIPELINE = ("plan", "plan-memory")
GRAPH_PIPELINE = ("effects", "form-tables", "decompose", "canonicalize", "cse", "fuse")

# An option sets the module's attribute of the same name, so that a dump keeps it. Each has these
# values, or with none listed, a list of names.
OPTIONS: Mapping[str, tuple[str, ...]] = {
    "bypass-ops": (),
    "implicit-fallbacks": ("true", "false"),
    "numerics": ("eager", "fast"),
    "products": ("native", "fused"),
    "target": target.CHOICES,
}


def split_pipeline(text: str) -> list[str]:
    """The passes of a pipeline's text, with or without `builtin.module(...)` around them."""
    found, depth = [""], 0
    for character in text:
        depth += (character in "({") - (character in ")}")
        if depth < 0:
            break
        if character == "," and not depth:
            found.append("")
        else:
            found[-1] += character
    if depth:
        raise CompileError(f"the brackets of the pipeline '{text}' do not match")
    names = [name.strip() for name in found if name.strip()]
    if len(names) == 1 and (whole := re.fullmatch(r"builtin\.module\s*\((.*)\)", names[0], re.S)):
        return split_pipeline(whole[1])
    return names


def name_of(text: str) -> str:
    """A pass's name, without its options."""
    return text if text.endswith(")") else text.partition("{")[0].strip()


def _settings(text: str) -> dict[str, Any]:
    """The module attributes that the options of one of our passes stand for."""
    name, found = name_of(text), dict[str, Any]()
    known = PASSES[name].options
    for option in text.partition("{")[2].removesuffix("}").split():
        key, given, value = option.partition("=")
        if key not in known:
            choices = f"its options are {', '.join(known)}" if known else "it takes none"
            raise CompileError(f"the pass '{name}' has no option '{key}'; {choices}")
        value, choices = value if given else "true", " or ".join(OPTIONS[key])
        if choices and value not in OPTIONS[key]:
            raise CompileError(f"the option '{key}' of '{name}' is {choices}, not '{value}'")
        parsed = {"true": True, "false": False}.get(value, value) if choices else value.split(",")
        found[f"fx.{key.replace('-', '_')}"] = parsed
    return found


def _is_ours(text: str) -> bool:
    entry = PASSES.get(name_of(text))
    return entry is not None and (entry.module or entry.function) is not None


def steps_of(text: str) -> list[str]:
    """The passes that one of our pipelines stands for. Any other pass stands for itself."""
    name = name_of(text)
    if name not in PASSES or not PASSES[name].steps:
        return [text]
    _settings(text)  # so that a wrong option is reported under the pipeline's name
    first, *rest = PASSES[name].steps
    return [first + text.strip().removeprefix(name), *rest]


def load(text: str) -> Any:
    """Imports one of our passes, if that is what this names."""
    source = PASSES[name_of(text)].module if _is_ours(text) else None
    return source and importlib.import_module(f"{__package__}.{source}")


def _upstream(text: str) -> passmanager.PassManager:
    manager = passmanager.PassManager("builtin.module")
    try:
        manager.add(text)
    except ValueError as error:
        problem = re.sub(r"^.*?(error|Parser>): ", "", str(error).strip().splitlines()[0])
        if not (unknown := re.match(r"'(.*)' does not refer to a registered pass", problem)):
            raise CompileError(f"in '{text}': {problem}") from None
        if unknown[1] in PASSES:
            raise CompileError(f"the pass '{unknown[1]}' runs on the whole module") from None
        guess = "".join(
            f"; did you mean '{n}'?" for n in difflib.get_close_matches(unknown[1], PASSES, 1)
        )
        raise CompileError(f"there is no pass '{unknown[1]}'{guess}") from None
    return manager


def check(names: Sequence[str]) -> None:
    """Raises for an unknown pass or option, before anything is run."""
    for text in names:
        (_settings if _is_ours(text) else _upstream)(text)


def _first_error(error: ir.MLIRError) -> tuple[str, str | None]:
    for diagnostic in error.error_diagnostics:
        return diagnostic.message, ops.source_line(ir.Location.from_attr(diagnostic.location.attr))
    return error.message, None


def _run_upstream(module: ir.Operation, text: str, *, verify: bool) -> None:
    manager = _upstream(text)
    manager.enable_verifier(verify)
    try:
        manager.run(module)
    except ir.MLIRError as error:
        problem, where = _first_error(error)
        if "unable to schedule" in problem and not text.endswith(")"):
            # It is for functions, and mlir-opt too would nest it.
            return _run_upstream(module, f"func.func({text})", verify=verify)
        raise PassError(f"the pass '{name_of(text)}' failed: {problem}", where=where) from None


def _run_ours(module: ir.Operation, text: str, *, verify: bool) -> None:
    name = name_of(text)
    action = PASSES[name].function or load(text).run
    raised: list[BaseException] = []

    def run_pass(op: ir.Operation, handle: Any) -> None:
        try:
            action(op)
        except BaseException as error:  # it must not unwind through MLIR's C++ frames
            raised.append(error)
            handle.signal_pass_failure()

    for key, value in _settings(text).items():
        attributes.put(module, key, value)
    manager = passmanager.PassManager("builtin.module")
    manager.enable_verifier(verify)
    manager.add(run_pass, name=name)
    try:
        manager.run(module)
    except ir.MLIRError as invalid:
        if not raised:
            problem, where = _first_error(invalid)
            raise PassError(f"the pass '{name}' left invalid IR: {problem}", where=where) from None
        (error,) = raised
        if isinstance(error, CompileError) or not isinstance(error, Exception):
            raise error from error.__cause__
        raise PassError(f"the pass '{name}' failed: {errors.describe(error)}") from error


def _verify_plans(module: ir.Operation, name: str) -> None:
    try:
        plan.verify(module)
    except CompileError as invalid:
        problem = f"the pass '{name}' left invalid IR: {invalid.message}"
        raise PassError(problem, where=invalid.where) from None


def _run_pass(module: ir.Operation, text: str, *, verify: bool) -> None:
    (_run_ours if _is_ours(text) else _run_upstream)(module, text, verify=verify)
    if verify:
        _verify_plans(module, name_of(text))


def run(
    module: ir.Operation,
    names: Sequence[str],
    *,
    verify: bool = True,
    after: Callable[[str], None] | None = None,
) -> None:
    """Runs passes in order, calling `after` with the name of each.

    For a pipeline, it is called for each step that changes the IR, and then for the whole. Only
    the result of the whole is verified.
    """
    for text in names:
        steps = steps_of(text)
        entry = PASSES.get(name_of(text))
        functions = len(ops.body(module).operations) if entry and entry.only_outlines else None
        reports_steps = after is not None and len(steps) > 1
        for step in steps:
            before = ops.to_text(module, locations=False) if reports_steps else None
            _run_pass(module, step, verify=verify and step == steps[-1])
            if after and before and ops.to_text(module, locations=False) != before:
                after(name_of(step))
        if after and functions != len(ops.body(module).operations):
            after(name_of(text))
