"""`fxmlir-opt`, the FileCheck files, and the dumps that it reads."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import lit
import pytest
import torch
from torch.export import Dim

import fxmlir
from fxmlir.passes import manager
from fxmlir.tools import cli, opt

SCRIPTS = {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
FILES = sorted(Path(__file__).parents[1].glob("filecheck/*.mlir"))


def shell(command, *args):
    words = ["bash", "-o", "pipefail", "-c", command, "run", *args]
    return subprocess.run(
        words, env=os.environ | SCRIPTS, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_filecheck(path, tmp_path):
    commands = re.findall(r"^// RUN: (.*)", path.read_text(), re.MULTILINE)
    assert commands
    for command in commands:
        done = shell(lit.script(command, path, tmp_path / "scratch"))
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("name", manager.PASSES)
def test_every_pass_is_listed_and_has_a_filecheck_test(name, capsys):
    opt.main(["--list-passes"])
    assert f"--{name} " in capsys.readouterr().out
    assert any(re.search(rf"RUN: .* --{name} .*FileCheck", path.read_text()) for path in FILES)


def test_plain_ir_does_not_import_torch():
    script = (
        "import sys; from fxmlir.tools import opt; opt.main(sys.argv[1:]);"
        "assert 'torch' not in sys.modules"
    )
    passes = ["--effects", "--canonicalize", "--cse", "--fuse", "--schedule"]
    source = FILES[0].with_name("opt-passes.mlir")
    assert b"kernel.nest" in subprocess.check_output(
        [sys.executable, "-c", script, source, *passes]
    )


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The tool's output, in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def call(*argv):
        opt.main([*map(str, argv), "-o", "out"])
        return Path("out").read_text()

    return call


def fails(run, *argv):
    with pytest.raises(SystemExit) as stop:
        run(*argv)
    return stop.value.code


# Dumps


def block(x, w, cache):
    hidden = torch.nn.functional.layer_norm(x @ w + x, (8,)).bfloat16()
    cache[:2].add_(hidden[:1])
    return torch.cat([hidden, hidden.flip(0) * 0.1], 1).softmax(0), hidden.sum(), x.mean(1).sign()


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    inputs = torch.randn(4, 8), torch.randn(8, 8), torch.zeros(5, 8)
    shapes = ({0: Dim.DYNAMIC}, None, None)
    fxmlir.compile(block, inputs, dynamic_shapes=shapes, strict=True, dump_dir=folder)
    return sorted(folder.glob("graph-000/[0-9]*.mlir"))


def test_each_dump_is_its_pass_run_on_the_one_before(dumps, run):
    names = [path.stem[3:] for path in dumps]
    lowering = "lower-to-loops merge-axes split-reductions"  # the steps that change something
    choices = "stream-tensors cache-values choose-vectors cascade-sums"
    graph = "effects decompose canonicalize cse fuse insert-checks"
    passes = f"{graph} {lowering} {choices} schedule plan plan-memory"
    assert names == ["import", *passes.split()]
    for before, after, name in zip(dumps, dumps[1:], names[1:], strict=False):
        assert run(before, f"--{name}", "--mlir-print-debuginfo") == after.read_text(), name
    line = block.__code__.co_firstlineno + 1
    assert re.search(rf"%layer_norm = .* // test_opt\.py:{line}\n", dumps[0].read_text())


def test_every_dump_runs_to_the_same_results(dumps, run):
    results = {run(path, "--run") for path in dumps}
    assert len(results) == 1
    assert "result 0: bfloat16[4, 16]" in results.pop()
    assert run(dumps[0], "--run") != run(dumps[0], "--run", "--seed=1")


def test_a_dump_survives_bytecode(dumps, run):
    opt.main([str(dumps[-1]), "--emit-bytecode", "-o", "dump.mlirbc"])
    assert run("dump.mlirbc", "--mlir-print-debuginfo") == dumps[-1].read_text()


def test_an_error_in_a_dump_is_at_the_dumps_line(dumps, run):
    lines = dumps[2].read_text().splitlines()
    at = next(i for i, line in enumerate(lines) if 'kind = "max"' in line)
    lines[at] = lines[at].replace('"max"', '"most"')
    Path("edited.mlir").write_text("\n".join(lines))
    message = fails(run, "edited.mlir")
    assert re.match(rf"edited\.mlir:{at + 1}:\d+: error: 'fx.reduce' op needs a kind", message)
    assert re.search(r"note: it comes from .*test_opt\.py:\d+$", message)


def test_dumps_go_to_a_new_folder_for_each_graph_and_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("FXMLIR_DUMP_DIR", str(tmp_path))
    (mine := tmp_path / "graph-000").write_text("the user's")
    exported = torch.export.export(torch.nn.ReLU(), (torch.ones(3),))
    fxmlir.fuse(exported, strict=True), fxmlir.fuse(exported, strict=True)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 3)
    fxmlir.fuse(exported, strict=True)
    pages = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("index.html")}
    assert pages == {"graph-001", "graph-002", "rank-3/graph-000"}
    assert mine.read_text() == "the user's"
    assert "llvm.load" in next(tmp_path.glob("*/relu_*.vector.mlir")).read_text()


# Emitting and running


class Gate(torch.nn.Linear):
    def forward(self, x):
        return torch.relu(super().forward(x)) * x


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    path, module, x = tmp_path_factory.mktemp("gate") / "gate.pt2", Gate(3, 3), torch.randn(2, 3)
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=({0: Dim.DYNAMIC},)), path)
    return path, module.requires_grad_(False), x


needs_objdump = pytest.mark.skipif(not shutil.which("objdump"), reason="no objdump")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], '"aten.relu.default"'),
        (["--emit=fx"], "torch.ops.fxmlir.kernel_"),
        (["--emit=fx", "--pass-pipeline="], "torch.ops.aten.relu.default(linear)"),
        (["--emit=triton"], ": return torch.relu(super().forward(x)) * x\n"),
        (["--emit=ttir", "--arch=sm_80"], "tt.load"),
        (["--emit=ptx", "--arch=sm_80"], ".target sm_80"),
        (["--emit=llvm", "--arch=sm_80"], "@llvm.nvvm."),
        (["--emit=asm", "--arch=sm_80"], "FMUL"),
        (["--emit=llvm"], "fmul <"),
        pytest.param(["--emit=asm"], "<phase0>:", marks=needs_objdump),
    ],
    ids=str,
)
def test_emit_from_an_exported_program(flags, expected, gate, run):
    assert expected in run(gate[0], *flags)


def test_run_takes_the_programs_weights_and_given_inputs(gate, run):
    path, module, x = gate
    assert run(path, "--run") == f"@graph result 0: float32[2, 3]\n{module(x)}\n"
    torch.save((other := torch.randn(5, 3),), "inputs.pt")
    for target in ("cpu", "interpret"):
        printed = run(path, "--run", "--inputs=inputs.pt", f"--target={target}")
        assert printed.endswith(f"{module(other)}\n")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (torch.ones(2, 4), "the input 'x' is float32[2, 4], but the module takes float32[s"),
        (torch.ones(3), "the input 'x' is float32[3], but"),
        ({"y": 1}, "inputs.pt: error: the module has no input 'y'; it has x, weight, bias"),
        ([1] * 4, "this has 4 values, and the module takes 3"),
        (Gate(1, 1), "inputs.pt: error: this is not a file of plain tensors"),
    ],
)
def test_wrong_inputs(saved, message, gate, run):
    torch.save(saved, "inputs.pt")
    assert message in fails(run, gate[0], "--run", "--inputs=inputs.pt")


# Bad input


def function(body):
    return f"func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {{\n  %y = {body} : (tensor<4xf32>) -> tensor<4xf32>\n  return %y : tensor<4xf32>\n}}\n"  # noqa: E501


NEG = function('"aten.neg.default"(%x)')
BLOWS_UP = "*".join(f"(a{i} + b{i})" for i in range(60))


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (NEG, ["--fues"], "fxmlir-opt: error: there is no pass 'fues'; did you mean 'fuse'?"),
        (NEG, ["--mlir-timings"], "fxmlir-opt: error: there is no flag --mlir-timings; did you"),
        (NEG, ["--fuse=fast"], "fxmlir-opt: error: the pass 'fuse' has no option 'fast'; its"),
        (NEG, ["--fuse=numerics=x"], "fxmlir-opt: error: the option 'numerics' of 'fuse' is eager"),
        (NEG, ["--cse=x=1"], "fxmlir-opt: error: in 'cse{x=1}': no such option x"),
        (NEG, ["-p", "func.func(fuse)"], "fxmlir-opt: error: the pass 'fuse' runs on the whole"),
        (NEG, ["-p", "func.func(cse"], "fxmlir-opt: error: the brackets of the pipeline"),
        (NEG, ["--arch=h100"], "fxmlir-opt: error: argument --arch: 'h100' is not a GPU such as"),
        (NEG, ["--run", "--emit=fx"], "fxmlir-opt: error: give only one of --emit"),
        (NEG, ["--import=absent.py"], "absent.py: error: cannot import it: FileNotFoundError"),
        (NEG, ["--reduce"], "in.mlir: error: nothing fails, so there is nothing to reduce"),
        (NEG, ["--run-reproducer"], "in.mlir: error: this is not a reproducer"),
        (NEG, ["--emit=ptx", "--cse"], "in.mlir: error: there is no kernel to emit"),
        (NEG, ["--emit=ptx", "--arch=gfx942"], "in.mlir: error: gfx942 has no PTX"),
        (NEG.replace("%x)", "%x"), [], "in.mlir:2:29: error: expected ')'"),
        (function('"py.exec"(%x)'), ["--run"], "in.mlir:2:8: error: 'py.exec' op is Python code"),
        (function('"custom.my.op.default"(%x)'), ["--run"], "in.mlir:2:8: error: 'custom.my.op."),
        (function('"aten.mm.default"(%x)'), ["--run"], "in.mlir:2:8: error: running 'mm_1' failed"),
        (function('"fx.neg"(%x)'), ["--verify-numerics"], "in.mlir: error: --verify-numerics need"),
        (
            function('"aten.nonzero.default"(%x)'),
            ["--decompose=implicit-fallbacks=false"],
            "in.mlir:2:8: error: aten.nonzero.default",
        ),
        ("", ["--run"], "in.mlir: error: the module has no function to run"),
        (NEG.encode("utf-16"), [], "in.mlir: error: not UTF-8 text"),
        (b"ML\xefR\x0d", [], "in.mlir: error: "),
        (b"PK\x03\x04", [], "in.mlir: error: this is not a whole archive"),
        (None, [], "in.mlir: error: No such file"),
        (NEG.replace("4x", "1x" * 65), [], "in.mlir:1:1: error: 'func.func' op a tensor may have"),
        (
            NEG.replace("<4xf32>", f'<?xf32, {{sizes = ["{BLOWS_UP}"]}}>'),
            [],
            "in.mlir:1:1: error: 'func.func' op a size expression may have at most 1,000 terms",
        ),
        ("\n#a = " + "[" * 1_000_000, [], "in.mlir:2:134: error: brackets may nest at most 128"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gets_a_message_and_no_output(content, flags, message, run):
    if content is not None:
        Path("in.mlir").write_bytes(content.encode() if isinstance(content, str) else content)
    Path("out").write_text("the user's")
    assert fails(run, "in.mlir", *flags).startswith(message)
    assert Path("out").read_text() == "the user's"


def test_an_endless_input_is_refused(run):
    assert fails(run, "/dev/zero") == "/dev/zero: error: IR may have at most 256 MiB"


def test_a_crash_in_mlir_is_a_message(tmp_path):
    (path := tmp_path / "deep.mlir").write_text("#a = affine_map<(d) -> (" + "-" * 1_000_000)
    done = shell('ulimit -c 0; fxmlir-opt "$1"', path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("fxmlir-opt: error: crashed with SIG")


def test_windows_text_reads_the_same(run):
    source = FILES[0].with_name("fuse.mlir")
    Path("saved.mlir").write_text(source.read_text(), encoding="utf-8-sig", newline="\r\n")
    printed = [run(path, "--split-input-file", "--effects") for path in (source, "saved.mlir")]
    assert printed[0] == printed[1]
    assert "fx.after" in printed[0]


def test_demo(capsys):
    cli.main(["demo"])
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("mul_mean_rsqrt_", "matches eager", "compile time", "speed-up")
    )
