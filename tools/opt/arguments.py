"""The command line."""

import argparse
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from fxmlir.dialects.core.errors import CompileError
from fxmlir.passes import manager
from fxmlir.tools import loading

SEPARATOR = "// -----"
EMITS = ("mlir", "fx", "triton", "ttir", "ptx", "llvm", "asm")
_SWITCHES = {
    "input and output": {
        "--split-input-file": f"treat the parts between `{SEPARATOR}` lines separately",
        "--verify-diagnostics": "check errors against the `expected-error` comments",
        "--emit-bytecode": "write MLIR bytecode, not text",
        "--mlir-print-debuginfo": "print locations, as dumps do",
        "--mlir-print-op-generic": "print every op in the generic form",
    },
    "passes": {
        "--list-passes": "list the passes and their options, and exit",
        "--mlir-print-ir-before-all": "print the IR to standard error before each pass",
        "--mlir-print-ir-after-all": "print it after each pass",
        "--mlir-print-ir-after-change": "print it after each pass that changed it",
        "--mlir-timing": "print the time of each pass",
    },
    "running": {
        "--run": "run the module on seeded inputs, and print its results",
        "--verify-numerics": "run it with each kernel beside the ops that it replaced",
        "--run-reproducer": "take the passes and the action from the file's RUN line",
        "--reduce": "shrink the module while it fails in the same way",
    },
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CompileError(message, where=self.prog)


def _arch(text: str) -> str:
    if not re.fullmatch(r"sm_\d{2,3}|gfx[0-9a-f]{3,4}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a GPU such as sm_90 or gfx942")
    return text


def pass_list() -> str:
    lines = []
    for name, entry in manager.PASSES.items():
        lines.append(f"  --{name:22}{entry.summary}")
        lines += [f"{'':26}  {k}={'|'.join(manager.OPTIONS[k]) or 'OP,...'}" for k in entry.options]
    usage = "Options follow a flag: --fuse='numerics=fast target=cuda'. Any other flag, such as\n"
    return "\n".join([*lines, "", f"{usage}--symbol-dce, names one of MLIR's upstream passes."])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="fxmlir-opt",
        usage="%(prog)s [FILE] [--PASS[=OPTIONS]]... [options]",
        description="Reads IR, runs passes on it in the order of their flags, and prints it.",
        epilog=f"the passes:\n{pass_list()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    files, passes, running = groups = list(map(parser.add_argument_group, _SWITCHES))
    files.add_argument(
        "input",
        nargs="?",
        default="-",
        metavar="FILE",
        help="MLIR text or bytecode, or an exported program; standard input by default",
    )
    files.add_argument("-o", dest="output", default="-", metavar="FILE", help="write here")
    files.add_argument("--emit", choices=EMITS, default="mlir", help="what to print")
    files.add_argument("--arch", type=_arch, help="the GPU to emit code for or to simulate")
    files.add_argument(
        "--target", choices=manager.OPTIONS["target"], help="overrides the module's target"
    )
    loading.add_import_flag(parser)
    passes.add_argument(
        "--pass-pipeline",
        "-p",
        dest="pipelines",
        action="append",
        metavar="TEXT",
        help="such as 'builtin.module(fuse{numerics=fast},func.func(cse))'",
    )
    running.add_argument("--seed", type=int, default=0, metavar="N", help="of the inputs")
    running.add_argument(
        "--inputs", type=Path, metavar="FILE", help="a tuple or a dict of them, from torch.save"
    )
    for group, switches in zip(groups, _SWITCHES.values(), strict=True):
        for flag, summary in switches.items():
            group.add_argument(flag, action="store_true", help=summary)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """`passes` lists the passes in order, or is None if the command says nothing of them."""
    parser = _parser()
    flags = re.findall(r"(?<=[ \n])--[a-z-]+", parser.format_help().partition("the passes:")[0])
    words = []
    for word in argv:
        # As in LLVM's tools, one dash will do.
        if named := re.fullmatch(r"--?([a-z][\w-]{2,})(?:=(.*))?", word, re.DOTALL):
            flag, value = f"--{named[1]}", named[2]
            if flag in flags:
                word = flag if value is None else f"{flag}={value}"
            elif near := difflib.get_close_matches(flag, flags, 1, 0.85):
                parser.error(f"there is no flag {flag}; did you mean {near[0]}?")
            else:
                word = f"--pass-pipeline={named[1]}" + (f"{{{value}}}" if value else "")
        words.append(word)
    args = parser.parse_args(words)
    actions = [args.emit != "mlir", args.emit_bytecode, args.run, args.verify_numerics]
    if sum(actions) > 1:
        parser.error("give only one of --emit, --emit-bytecode, --run and --verify-numerics")
    if args.split_input_file and (args.reduce or args.emit_bytecode):
        parser.error("--reduce and --emit-bytecode take one module, so not --split-input-file")
    args.passes = args.pipelines and [n for t in args.pipelines for n in manager.split_pipeline(t)]
    return args
