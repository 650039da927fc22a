"""What a `RUN:` line may ask for. It comes with the file, so it is trusted no more than the IR."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from fxmlir.diagnosis import reproducers
from fxmlir.dialects.core.errors import CompileError
from fxmlir.passes import manager
from fxmlir.tools.opt import arguments

# Neither where to write nor what to import.
_FOLLOWED = ("passes", "emit", "arch", "target", "run", "verify_numerics", "seed", "inputs")
# Others of MLIR's passes read or write files, or run a pipeline that an option or the IR names.
_UPSTREAM = frozenset(
    {
        *("builtin.module", "func.func", "canonicalize", "cse", "sccp", "remove-dead-values"),
        *("symbol-dce", "symbol-privatize", "strip-debuginfo", "topological-sort"),
    }
)
_PLAIN_OPTIONS = re.compile(r"\{[\w= -]*\}", re.ASCII)


def check_passes(passes: Sequence[str]) -> None:
    """Raises unless each is known to change nothing but the IR."""
    for text in passes:
        entry = manager.PASSES.get(manager.name_of(text))
        if entry is not None and (entry.module or entry.function) is not None:
            continue
        for word in re.findall(r"[^\s(),]+", _PLAIN_OPTIONS.sub(" ", text)):
            if word not in _UPSTREAM:
                raise CompileError(
                    f"a RUN line may not run the pass {word.partition('{')[0]!r:.80}"
                    + " with these options" * (word.partition("{")[0] in _UPSTREAM),
                    note="if you trust it, give the passes on the command line",
                )


def follow(args: argparse.Namespace, text: str) -> None:
    """Takes from the file's RUN line what the command line leaves unsaid."""
    flags = reproducers.flags_in(text, Path(args.input).absolute().parent)
    if flags is None and args.run_reproducer:
        raise CompileError("this is not a reproducer: it has no `// RUN: fxmlir-opt %s` line")
    recorded, usual = vars(arguments.parse(flags or [])), vars(arguments.parse([]))
    taken = {key: recorded[key] for key in _FOLLOWED if vars(args)[key] == usual[key]}
    check_passes(taken.get("passes") or ())
    if (inputs := taken.get("inputs")) is not None and inputs.exists() and not inputs.is_file():
        raise CompileError(f"the inputs of a RUN line must be a plain file, and {inputs} is not")
    vars(args).update(taken)
