"""Shows that a refactoring leaves the generated code as it was.

    python tools/code_diff.py record after
    PYTHONPATH=../other-checkout python tools/code_diff.py record before
    python tools/code_diff.py compare before after

`record` writes, for each benchmark pattern and each model of the zoo, the graph's calls and every
kernel's LLVM IR and Triton source. Names are numbered in order of appearance, so they do not count.
It reads only dump folders, and so can record an older checkout.
"""

import argparse
import ast
import difflib
import itertools
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_LLVM_NAME = re.compile(r"%[A-Za-z_][\w.]*|@\w*kernel_[0-9a-f]{16}[\w.]*")
_KERNEL = re.compile(r"kernel_[0-9a-f]{16}")
_TARGETS = {"ll": {"target": "cpu"}, "py": {"target": "cuda", "arch": "sm_90"}}

Case = tuple[Any, Any, Any]  # a module or a function, its inputs, and their dynamic shapes


def _numbering(stem: str) -> Callable[[str], str]:
    numbers: dict[str, int] = {}
    return lambda name: f"{stem}{numbers.setdefault(name, len(numbers))}"


def anonymous_llvm(text: str) -> str:
    number = _numbering("v")
    lines = (line for line in text.splitlines() if not line.startswith((";", "source_filename")))
    return _LLVM_NAME.sub(lambda name: name[0][0] + number(name[0]), "\n".join(lines))


def anonymous_python(text: str) -> str:
    """Without its comments too."""
    tree, number = ast.parse(text), _numbering("v")
    nodes = list(ast.walk(tree))
    own = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    own |= {n.arg for n in nodes if isinstance(n, ast.arg)}
    own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    return re.sub(
        r"(?<![\w.])[A-Za-z_]\w*(?![\w=])",
        lambda name: number(name[0]) if name[0] in own else name[0],
        ast.unparse(tree),
    )


def _cases(only: str) -> Iterator[tuple[str, Case]]:
    import torch

    from fxmlir.tools.bench import patterns, zoo

    dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    for pattern, dtype, rows in itertools.product(patterns.PATTERNS, dtypes, (1, 128, "dynamic")):
        if re.search(only, name := f"pattern-{pattern}-{dtype}-{rows}"):
            count = rows if isinstance(rows, int) else 256
            function, inputs = patterns.PATTERNS[pattern](count, dtypes[dtype])
            varying = [{0: torch.export.Dim.AUTO} if x.dim() > 1 else None for x in inputs]
            yield name, (function, inputs, varying if rows == "dynamic" else None)
    for model, (dtype, sizes) in itertools.product(
        zoo.MODELS, (("float32", "static"), ("bfloat16", "dynamic"))
    ):
        if re.search(only, name := f"zoo-{model}-{dtype}-{sizes}"):
            module, inputs = zoo.MODELS[model](dtypes[dtype])
            yield name, (module, inputs, zoo.DYNAMIC[model] if sizes == "dynamic" else None)


def _listing(case: Case, extension: str) -> str:
    import fxmlir

    module, inputs, shapes = case
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"strict": True, "dump_dir": folder, **_TARGETS[extension]}
        fast = fxmlir.compile(module, inputs, dynamic_shapes=shapes, **options)
        files = {path.name: path for path in Path(folder).glob(f"*/*.{extension}")}
        labels = {call.kernel: call.label for call in fast.meta["fxmlir_report"].calls}
        calls = [str(node.target) for node in fast.graph.nodes if node.op == "call_function"]
        graph = "\n".join(call for call in calls if call.startswith(("aten.", "fxmlir.")))
        number = _numbering("kernel")
        anonymous = anonymous_llvm if extension == "ll" else anonymous_python
        kernels = [
            f"\n{number(name)}:\n{anonymous(files[f'{labels[name]}.{extension}'].read_text())}"
            for name in dict.fromkeys(_KERNEL.findall(graph))
        ]
    return "\n".join([_KERNEL.sub(lambda name: number(name[0]), graph), *kernels, ""])


def record(folder: Path, only: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in _cases(only):
        for extension in _TARGETS:
            (folder / f"{name}.{extension}.txt").write_text(_listing(case, extension))
        print(name, file=sys.stderr)


def compare(before: Path, after: Path) -> bool:
    """Prints the differences. Returns whether all that `after` holds is the same in `before`."""
    files, changed = sorted(after.glob("*.txt")), 0
    for new in files:
        old = before / new.name
        texts = (path.read_text().splitlines(keepends=True) for path in (old, new))
        difference = list(difflib.unified_diff(next(texts), next(texts), str(old), str(new)))
        sys.stdout.writelines(difference)
        changed += bool(difference)
    print(f"{changed} of {len(files)} listings differ")
    return bool(files) and not changed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("folder", type=Path)
    recording.add_argument("--only", default="", help="a regular expression, such as zoo-gpt2")
    comparing = commands.add_parser("compare")
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    args = parser.parse_args(arguments)
    if args.command == "record":
        record(args.folder, args.only)
    elif not compare(args.before, args.after):
        sys.exit(1)


if __name__ == "__main__":
    main()
