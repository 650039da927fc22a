"""The `fxmlir` command."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.target import CHOICES
from fxmlir.tools import loading


def _demo(args: argparse.Namespace) -> None:
    from fxmlir.tools import demo

    demo.run(args.device)


def _bench(args: argparse.Namespace) -> None:
    from fxmlir.tools.bench import running

    if not running.run(args):
        sys.exit(1)


def _check(args: argparse.Namespace) -> None:
    from fxmlir import options
    from fxmlir.tools import check

    place = check.Place(args.device, args.arch)
    options.parse(place.options)
    command = f"fxmlir check --device {args.device}" + (f" --arch {args.arch}" if args.arch else "")
    if not check.run(command, check.all_steps(place)):
        sys.exit(1)


def _explain(args: argparse.Namespace) -> None:
    from fxmlir.tools import programs

    programs.explain(args)


def _verify(args: argparse.Namespace) -> None:
    from fxmlir.tools import programs

    programs.verify(args)


def _profile(args: argparse.Namespace) -> None:
    from fxmlir.tools import programs

    programs.profile(args)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _add_diagnosis(
    explain: argparse.ArgumentParser,
    verify: argparse.ArgumentParser,
    profile: argparse.ArgumentParser,
) -> None:
    explain.set_defaults(run=_explain)
    verify.set_defaults(run=_verify)
    profile.set_defaults(run=_profile)
    for command in (explain, profile):
        command.add_argument("--json", action="store_true", help="print JSON")
        command.add_argument("--module", metavar="KEY", help="of an archive that holds several")
    for command in (verify, profile):
        command.add_argument(
            "--inputs",
            type=Path,
            metavar="FILE",
            help="a tuple or a dict from torch.save; by default the program's example inputs",
        )
    for command in (explain, verify, profile):
        writers = "torch.export.save" + " or fxmlir.save" * (command is not verify)
        command.add_argument("program", type=Path, help=f"a .pt2 file from {writers}")
        command.add_argument(
            "--pipeline", type=Path, metavar="FILE", help="a YAML file, in place of the default"
        )
        command.add_argument("--target", choices=CHOICES)
        command.add_argument("--arch", help="the GPU to compile for or to simulate")
        command.add_argument("--numerics", choices=("eager", "fast"))
        command.add_argument("--products", choices=("native", "fused"))
        command.add_argument("--freeze", action="store_true", help="fold and pack the weights")
        command.add_argument(
            "--bypass-ops", nargs="+", metavar="OP", help="ops that stay native, such as aten.silu"
        )
        command.add_argument("--dump-dir", type=Path, metavar="DIR", help="write dumps here")
        loading.add_import_flag(command)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fxmlir", description="A fusion compiler for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="fuse a small Llama, check it and time it")
    demo.set_defaults(run=_demo)
    _add_diagnosis(
        commands.add_parser("explain", help="say what is fused in an exported program, and why"),
        commands.add_parser("verify", help="run each of its kernels beside the ops it replaced"),
        commands.add_parser("profile", help="time each of its kernels and native ops"),
    )
    check = commands.add_parser("check", help="see whether all works on this machine")
    check.set_defaults(run=_check)
    check.add_argument("--device", choices=("cpu", "cuda", "simulate"), default="cpu")
    check.add_argument("--arch", help="the GPU to simulate")
    bench = commands.add_parser("bench", help="race eager, Inductor and other runtimes")
    bench.set_defaults(run=_bench)
    suites = "kernels", "models", "products", "serving", "training", "compile", "cliffs", "flex"
    bench.add_argument("suite", nargs="?", choices=suites, default="kernels")
    bench.add_argument("--count", action="store_true", help="estimate GPU costs, and time nothing")
    bench.add_argument("--seed", type=int, default=0, help="of the cases of cliffs")
    bench.add_argument("--cases", type=_positive, default=300, metavar="N", help="how many")
    bench.add_argument(
        "--only", nargs="+", default=[], metavar="NAME", help="patterns or models to run"
    )
    bench.add_argument(
        "--against", nargs="*", metavar="NAME", help="the contenders of a frozen pretrained model"
    )
    bench.add_argument(
        "--rounds", type=_positive, default=15, metavar="N", help="turns of a model or a product"
    )
    bench.add_argument("--onnx", type=Path, metavar="DIR", help="keep exported models here")
    bench.add_argument(
        "--rows", nargs="+", type=_positive, metavar="N", help="sizes of the patterns"
    )
    bench.add_argument(
        "--dtypes", nargs="+", default=[], choices=("float32", "bfloat16", "float16")
    )
    bench.add_argument(
        "--out", type=Path, metavar="DIR", help="write a table, JSON and a chart here"
    )
    bench.add_argument(
        "--budget", type=_positive, default=math.inf, metavar="SECONDS", help="stop after this long"
    )
    for command in (demo, bench):
        command.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    import torch

    if getattr(args, "device", None) == "cuda" and not torch.cuda.is_available():
        sys.exit("fxmlir: error: --device cuda needs a GPU, and torch finds none")
    try:
        args.run(args)
    except CompileError as error:
        sys.exit(str(error) if error.where else f"fxmlir: error: {error}")
    except (ValueError, OSError) as error:
        sys.exit(f"fxmlir: error: {error}")


if __name__ == "__main__":
    main()
