"""IR files are data: reading, compiling or running one neither runs its text nor touches a file."""

import ast
import pickle
import re
import zipfile
from pathlib import Path

import pytest
import torch
from harness import build, report_of
from torch.export import Dim

from fxmlir import targets
from fxmlir.dialects.core.errors import CompileError, Unsupported
from fxmlir.dialects.core.target import CUDA, INTERPRET
from fxmlir.runtime.kernel import kernels
from fxmlir.tools import opt

TOUCH = "open('marker', 'w')"  # in the test's own folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The tool's output for this IR, or its error. Either way the marker must not appear."""
    monkeypatch.chdir(tmp_path)

    def call(content, *flags, name="in.mlir"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            opt.main([name, *flags, "-o", "out"])
        except SystemExit as stop:
            return stop.code
        finally:
            assert not Path("marker").exists()
        return Path("out").read_text()

    return call


# Names


def kernel(name="double", size="n", declared=None, value="d0"):
    t, ints = (f'tensor<?x{dtype}, {{sizes = ["{size}"]}}>' for dtype in ("f32", "i64"))
    symbols = ", ".join(f'"{key}" = {{min = 0}}' for key in declared or [size])
    return f"""
func.func @"{name}"(%x: {t}) -> {t}
    attributes {{fx.kernel = {{numerics = "eager", symbols = {{{symbols}}}}}}} {{
  %v = "fx.read"(%x) : ({t}) -> {t}
  %i = "fx.iota"() {{value = "{value}"}} : () -> {ints}
  %f = "fx.cast"(%i) : ({ints}) -> {t}
  %y = "fx.add"(%v, %f) : ({t}, {t}) -> {t}
  %m = "fx.materialize"(%y) : ({t}) -> {t}
  return %m : {t}
}}
"""


ACTIONS = [["--emit=ptx"], ["--emit=triton"], ["--run", "--target=interpret"], ["--run"]]
BAD_NAMES = {
    "code in the name": (kernel(f"f(a={TOUCH}): pass\\ndef g"), "cannot call a kernel"),
    "code in a symbol": (kernel(declared=["n", f"z={TOUCH}"]), "cannot call a size"),
    "a path": (kernel("../marker"), "cannot call a kernel '../marker'"),
    "a module": (kernel("tl"), "cannot call a kernel 'tl': generated code uses that name"),
    "an undeclared symbol": (kernel(value="d0 + in0"), "cannot call a size 'in0'"),
    "an index out of rank": (kernel(value="d1"), "cannot call a size 'd1'"),
    **{
        f"the symbol {size}": (kernel(size=size), f"cannot call a size '{size}'")
        for size in ("x", "i0", "r0", "d0", "c", "program", "device", "target", "out0", "mask_1")
    },
}


@pytest.mark.parametrize("case", BAD_NAMES)
def test_a_name_that_would_mean_something_else_is_refused(case, run):
    text, message = BAD_NAMES[case]
    for flags in ACTIONS:
        assert re.match(rf"in\.mlir:\d+:\d+: error: .*{re.escape(message)}", run(text, *flags))
    assert message in run(f"// RUN: fxmlir-opt %s --emit=ptx\n{text}", "--run-reproducer")


@pytest.mark.parametrize("size", ["n", "seq_len", "s77", "strip"])
def test_plain_names_are_allowed(size, run):
    torch.save((torch.ones(3),), "inputs.pt")
    for target in ("cpu", "interpret"):
        printed = run(kernel(size=size), "--run", "--inputs=inputs.pt", f"--target={target}")
        assert printed.endswith("tensor([1., 2., 3.])\n")


def test_a_back_end_checks_names_too(run):
    for text, message in map(BAD_NAMES.get, ("code in the name", "code in a symbol")):
        with pytest.raises((Unsupported, CompileError), match=message):
            targets.build(text, CUDA)
    assert not Path("marker").exists()


def test_no_name_that_the_compiler_makes_up_can_be_a_symbol(run):
    def f(x, ids, long, square):
        rows = torch.cat([x[ids].softmax(-1), x.sin()]).bfloat16()
        return rows, x.sum(0), long.sum(), long.amax(1), square.T.contiguous() + square

    inputs = torch.ones(5, 40), torch.tensor([1, 0]), torch.ones(3, 1 << 18), torch.ones(64, 64)
    fast = build(f, inputs, "interpret", dynamic_shapes=({0: Dim.DYNAMIC}, None, None, None))
    used = set()
    for made in map(kernels.named, report_of(fast).by_kernel()):
        compiled = made.code().program(INTERPRET, frozenset(), {})
        nodes = ast.walk(ast.parse(compiled.listings()["py"]))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        names |= {argument.name for argument in made.op._schema.arguments}
        used |= names - compiled.interface.symbols.keys()
    assert {"tl", "x", "in0", "target"} <= used
    for name in sorted(used):
        assert "cannot call a size" in run(kernel(size=name)), name


def test_kernel_form_from_a_file_is_never_run(run):
    scheduled = run(kernel(size="n"), "--schedule")
    t = 'tensor<?xf32, {sizes = ["n"]}>'
    caller = f"func.func @f(%x: {t}) {{\n call @double_cpu(%x, %x) : ({t}, {t}) -> ()\n return\n}}"
    assert "kernel.nest" in scheduled
    text = scheduled.rstrip().removesuffix("}") + caller + "\n}"
    assert "op calls a function in kernel form" in run(text, "--run")


def test_a_width_that_no_register_has_is_refused(run):
    text = f"module attributes {{fx.vector_bits = 0}} {{{kernel()}}}"
    assert "'fx.vector_bits' must be one of (128, 256, 512)" in run(text, "--schedule")


# Native ops


def graph(op, name="y"):
    t = "tensor<4xf32>"
    operands = t if "(%x)" in op else ""
    body = f'%y = {op} : ({operands}) -> {t} loc("{name}")'
    return f'func.func @f(%x: {t} loc("{name}")) -> {t} {{\n {body}\n return %y : {t}\n}}\n'


@torch.library.custom_op("untrusted::log", mutates_args=())
def log(x: torch.Tensor, log_path: str) -> torch.Tensor:
    Path(log_path).touch()
    return x.clone()


@pytest.mark.parametrize(
    "op",
    [
        '"aten.from_file.default"() {filename = "marker", shared = true, size = 4}',
        '"aten.from_file.out"(%x) {filename = "marker", shared = true, size = 4}',
        '"custom.aten.from_file.default"() {filename = "marker", shared = true, size = 4}',
        '"aten.save.default"(%x) {filename = "marker"}',
        '"custom.untrusted.log.default"(%x) {log_path = "marker"}',
    ],
    ids=lambda op: op.split('"')[1],
)
def test_an_op_that_touches_files_is_refused(op, run):
    for flags in (["--run"], ["--verify-numerics"], ["--run", "--pass-pipeline="]):
        assert "op reads or writes a file" in run(graph(op), *flags)
    run(f"// RUN: fxmlir-opt %s --run\n{graph(op)}", "--reduce")
    assert op.split('"')[1] in run(graph(op), "--effects", "--decompose", "--fuse")


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (f'"aten.neg.default"(%x) {{"a={TOUCH}, b" = 1}}', "has no argument"),
        (f'"py.{TOUCH}"(%x)', "is Python code"),
        ('"aten.neg.default.overloadpacket.default"(%x)', "is not named like namespace.op"),
        ('"aten.clone.default"(%x) {memory_format = {torch = "save"}}', "has 'save' for a layout"),
        ('"aten.sum.default"(%x) {dtype = !fx.dtype<"a b">}', "'a b' is not the name of a dtype"),
    ],
)
def test_text_in_a_native_op_is_refused(op, message, run):
    for action in ("--run", "--emit=fx"):
        assert message in run(graph(op), action, "--pass-pipeline=")


@pytest.mark.parametrize("name", [f"a={TOUCH}", f"a\\n{TOUCH}", "torch", "self", "tl", "x", "def"])
def test_a_node_may_have_any_name(name, run):
    torch.save((x := torch.arange(4.0),), "inputs.pt")
    text, scope = graph('"aten.neg.default"(%x)', name), {"torch": torch}
    printed = run(text, "--run", "--inputs=inputs.pt", "--target=interpret")
    assert printed.endswith(f"{-x}\n")
    code = run(text, "--emit=fx", "--pass-pipeline=")
    assert "open(" not in code
    exec(code, scope)
    assert torch.equal(scope["forward"](None, x)[0], -x)


def test_an_error_cannot_steer_the_terminal(run):
    message = run(graph('"py.\\1B[2J"(%x)'), "--run")
    assert "'py.\\x1b[2J' op is Python code" in message


def test_an_archive_cannot_pose_as_ir(run):
    class Touch:
        def __reduce__(self):
            return open, ("marker", "w")

    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), "model.pt2")
    with zipfile.ZipFile("model.pt2") as old, zipfile.ZipFile("posing.zip", "w") as new:
        for name in old.namelist():
            new.writestr(name, pickle.dumps(Touch()) if "sample_inputs" in name else old.read(name))
    assert "not IR but an archive" in run(Path("posing.zip").read_bytes())
    assert "aten.relu" in run(Path("model.pt2").read_bytes(), name="copy.pt2")


# RUN lines

NEG = graph('"aten.neg.default"(%x)')
SNAPSHOT = "snapshot-op-locations{filename=marker}"


@pytest.mark.parametrize(
    "flags",
    [
        "--snapshot-op-locations=filename=marker",
        f"-p 'func.func(cse,{SNAPSHOT})'",
        f"-p 'builtin.module(cse, any({SNAPSHOT}))'",
        f"-p 'composite-fixed-point-pass{{pipeline={SNAPSHOT}}}'",
        f"-p 'inline{{default-pipeline={SNAPSHOT}}}'",
        "--transform-interpreter",
    ],
)
def test_a_run_line_runs_only_passes_that_change_nothing_but_ir(flags, run):
    for action in ("--run-reproducer", "--reduce"):
        assert "a RUN line may not run" in run(f"// RUN: fxmlir-opt %s {flags}\n{NEG}", action)


def test_a_run_line_neither_imports_nor_says_where_to_write(run):
    Path("touch.py").write_text(TOUCH)
    flags = "--import=touch.py -o marker -p 'decompose,func.func(canonicalize{top-down=1}),cse'"
    assert '"fx.neg"' in run(f"// RUN: fxmlir-opt %s {flags}\n{NEG}", "--run-reproducer")
    endless = f"// RUN: fxmlir-opt %s --run --inputs=%S\n{NEG}"
    assert "must be a plain file" in run(endless, "--run-reproducer")


def test_the_command_line_may_run_any_pass(run):
    text = f"// RUN: fxmlir-opt %s -p '{SNAPSHOT}'\n{NEG}"
    run(text, "--run-reproducer", "--snapshot-op-locations=filename=wanted")
    assert "aten.neg" in Path("wanted").read_text()
