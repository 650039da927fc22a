"""`fxmlir-opt`: reads IR, runs passes on it in the order of their flags, and prints it."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from fxmlir.dialects import ops
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.context import ir_context
from fxmlir.dialects.errors import CompileError, Unsupported
from fxmlir.passes import manager

_SEPARATOR = "// -----"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fxmlir-opt", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "input", nargs="?", default="-", help="a .mlir file; standard input by default"
    )
    parser.add_argument(
        "-o", dest="output", type=Path, metavar="FILE", help="write here, not to standard output"
    )
    parser.add_argument("--list-passes", action="store_true", help="list the passes and exit")
    parser.add_argument(
        "--split-input-file",
        action="store_true",
        help=f"treat the parts between `{_SEPARATOR}` lines separately",
    )
    parser.add_argument(
        "--mlir-print-debuginfo", action="store_true", help="print locations, as dumps do"
    )
    parser.add_argument(
        "--mlir-print-ir-after-all",
        action="store_true",
        help="print the IR to standard error after each pass",
    )
    group = parser.add_argument_group("passes")
    for name, entry in manager.PASSES.items():
        group.add_argument(
            f"--{name}", dest="passes", action="append_const", const=name, help=entry.summary
        )
    return parser


def _describe(error: ir.MLIRError, name: str) -> str:
    """MLIR's diagnostics, as `file:line:col: error: ...`."""
    lines = []
    for diagnostic in error.error_diagnostics:
        place = ir.Location.from_attr(diagnostic.location.attr)  # this gives it its own class
        where = ops.source_line(place) or name
        if isinstance(place, ir.FileLineColLoc):
            file = name if place.filename == "-" else place.filename
            where = f"{file}:{place.start_line}:{place.start_col}"
        lines.append(f"{where}: error: {diagnostic.message}")
    return "\n".join(lines)


def _process(text: str, name: str, args: argparse.Namespace) -> str:
    try:
        module = ir.Module.parse(text)
    except ir.MLIRError as error:
        raise CompileError(_describe(error, name)) from None

    def printed() -> str:
        return ops.to_text(module.operation, locations=args.mlir_print_debuginfo)

    def after(ran: str) -> None:
        if args.mlir_print_ir_after_all:
            print(f"// -----// IR Dump After {ran} //----- //\n{printed()}", file=sys.stderr)

    manager.run(module.operation, args.passes or (), after=after)
    return printed()


def _run(args: argparse.Namespace, name: str) -> None:
    data = sys.stdin.buffer.read() if args.input == "-" else Path(args.input).read_bytes()
    text = data.decode("utf-8-sig")
    parts = (
        re.split(rf"^{_SEPARATOR}(?=\s*$)", text, flags=re.MULTILINE)
        if args.split_input_file
        else [text]
    )
    results, skipped = [], 0
    with ir_context():
        for part in parts:
            results.append(_process("\n" * skipped + part, name, args).rstrip("\n") + "\n")
            skipped += part.count("\n")
    output = f"{_SEPARATOR}\n".join(results).encode()
    (args.output.write_bytes if args.output else sys.stdout.buffer.write)(output)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.list_passes:
        print("\n".join(f"--{name:14}{entry.summary}" for name, entry in manager.PASSES.items()))
        return
    name = "<stdin>" if args.input == "-" else args.input
    try:
        _run(args, name)
    except CompileError as error:
        sys.exit(str(error))
    except UnicodeDecodeError:
        sys.exit(f"{name}: error: not UTF-8 text")
    except OSError as error:
        sys.exit(f"{error.filename}: error: {error.strerror}")
    except (Unsupported, ValueError) as error:
        sys.exit(f"{name}: error: {error}")


if __name__ == "__main__":
    main()
