"""The report, `verify`, reproducers and `--reduce`, on a compiler with bugs planted in it."""

import copy
import json
import os
import re
import runpy
import shlex
import signal
import tempfile
from pathlib import Path

import pydantic
import pytest
import torch
from harness import assert_same, build, compare, duplicate, report_of
from torch.export import Dim
from torch.nn import functional as F

import fxmlir
from fxmlir import targets
from fxmlir.diagnosis.verify import Check
from fxmlir.dialects.core import ops
from fxmlir.dialects.fx import values
from fxmlir.dialects.fx.values import Value
from fxmlir.passes import canonicalize
from fxmlir.report import Cost, Report
from fxmlir.tools import cli, opt


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    torch.manual_seed(0)


@pytest.fixture
def plant(monkeypatch):
    """Adds a rule to `canonicalize`."""

    def add(name, rule):
        monkeypatch.setitem(canonicalize._RULES, name, [rule, *canonicalize._RULES[name]])

    return add


def as_identity(op):
    return op.operands[0]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 16, False), torch.nn.Linear(16, 16, False)

    def forward(self, x):
        x = torch.tanh(x) * 0.5
        x = x + self.first(x)
        scale = (x * 3 - 1).abs().sigmoid().amax(-1, keepdim=True) + 0.25
        return self.second((x / scale).clamp(-1, 1) * x).relu()


def line_of(text):
    lines = Path(__file__).read_text().splitlines()
    return f"{__file__}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def failure(main, *argv):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, argv)))
    return stop.value.code


def replay_command(message):
    """The arguments of the command that an error gives."""
    program, *arguments = shlex.split(re.search(r"`(fxmlir-opt .*?)`", message)[1])
    assert program == "fxmlir-opt"
    return arguments


def reduced(path, *flags):
    """The names of the ops that `--reduce` leaves, and the flags that it ends with."""
    opt.main([str(path), "--reduce", *flags, "-o", "small.mlir"])
    text = Path("small.mlir").read_text()
    return re.findall(r'"([\w.]+)"\(%', text), text.splitlines()[0].split()[4:]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "model.pt2"
    torch.manual_seed(0)
    torch.export.save(torch.export.export(Model(), (torch.randn(4, 16),)), path)
    return path


# The report


def test_explain(program, capsys):
    cli.main(["explain", str(program), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert list(found["kernels"].values()) == [1, 1, 1]
    tensor, weight = 4 * 16 * 4, 16 * 16 * 4
    first, second, _ = found["calls"]
    assert first["before"] == {"launches": 2, "bytes": 4 * tensor}
    assert first["after"] == {"launches": 1, "bytes": 2 * tensor}
    assert found["after"] == {"launches": 5, "bytes": 11 * tensor + 2 * weight}
    assert found["before"]["launches"] == 15
    reason = "a native op runs after its producer"
    assert second["splits"] == [{"node": "mul", "reason": reason, "source": line_of("tanh(x) *")}]
    assert found["native"][0]["source"] == line_of("x + self.first(x)")

    cli.main(["explain", str(program), "--bypass-ops", "aten.tanh"])
    text = capsys.readouterr().out
    assert f"1 x aten.tanh.default  is in bypass_ops\n         at {line_of('tanh(x) *')}\n" in text
    assert "in all: launches 15 -> 6, bytes moved" in text


def test_report_counts_phases_and_only_what_is_read():
    def f(table, ids, wide):
        return F.embedding(ids, table)[:, :4] * 2, wide.sum()

    inputs = torch.randn(1000, 8), torch.arange(3), torch.randn(100_000)
    report = report_of(build(f, inputs))
    looked_up, stored = 3 * 4 * 4, 3 * 4 * 4 + 4
    assert report.after.launches == len(report.calls) + 1
    assert 0 < report.after.bytes - (400_000 + looked_up + stored) <= 3 * 8
    adapter = pydantic.TypeAdapter(Report)
    assert adapter.validate_json(adapter.dump_json(report)) == report
    assert adapter.validate_json('{"calls": [], "native": []}').before == Cost()


@pytest.mark.parametrize("command", ["explain", "verify"])
def test_commands_refuse_what_is_no_program(command, program):
    Path("cut.pt2").write_bytes(program.read_bytes()[:999])
    torch.save({}, "weights.pt")
    assert "No such file" in failure(cli.main, command, "absent.pt2")
    assert failure(cli.main, command, "cut.pt2").startswith("cut.pt2: error: this is not a whole")
    assert "error: torch cannot load it" in failure(cli.main, command, "weights.pt")
    assert "no op aten.nope" in failure(cli.main, command, program, "--bypass-ops", "nope")


# Verify


def test_verify_passes_a_sound_compiler(program, capsys):
    cli.main(["verify", str(program)])
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].endswith("  exact")
    assert lines[3] == "no divergence from eager in 3 kernel call(s)"
    torch.save(torch.ones(2), "wrong.pt")
    assert "does not run on these" in failure(cli.main, "verify", program, "--inputs", "wrong.pt")


def test_a_wrong_rewrite_is_named_and_reduced(program, plant, capsys):
    plant("fx.abs", as_identity)
    calls = fxmlir.fuse(torch.export.load(program), strict=True)[1].report.calls
    (culprit,) = (call.kernel for call in calls if "aten.amax.default" in call.ops)

    message = failure(cli.main, "verify", program)
    expected = rf"{re.escape(line_of('self.second(('))}: error: {culprit} diverges from eager by "
    assert re.match(expected + r"[\d,]+ ULPs in 'mul_2'\nnote: element \[\d+, \d+\] is ", message)
    assert f"mul sub abs sigmoid amax add at {line_of('scale = (x * 3')}: scale = " in message

    path, flag = replay_command(message)
    assert failure(opt.main, path, flag).splitlines()[:2] == message.splitlines()[:2]
    needed = ["--decompose", "--canonicalize", "--verify-numerics"]
    assert reduced(path) == (["aten.abs.default"], needed)
    assert "reduced from 10 ops to 1" in capsys.readouterr().err
    assert "diverges" in failure(opt.main, "small.mlir", "--run-reproducer")
    assert reduced(program, "--verify-numerics") == (["aten.abs.default"], needed)


def test_reducing_keeps_the_inputs_that_a_failure_needs(plant):
    def self_difference(op):
        x = Value(op.operands[0])
        return values.full(x.shape, 0, x.dtype).ir if op.operands[1] == x.ir else None

    def f(x, y):
        big = x * y
        return (big - big + y).flip(0)

    plant("fx.sub", self_difference)
    x = torch.tensor([1.0, 1e30, 3.0])
    fast = build(f, (x, x), verify=True, dynamic_shapes=[{0: Dim.DYNAMIC}] * 2)
    assert_same(fast(x, x / x), f(x, x / x))
    with pytest.raises(
        fxmlir.CompileError, match=r"element \[1\] is 1.0+2e\+30, not nan"
    ) as caught:
        fast(x, x)
    names, flags = reduced(replay_command(str(caught.value))[0])
    assert (names, flags[-1]) == (["aten.sub.Tensor"], "--inputs=%S/small.inputs.pt")
    assert "is 0, not nan" in failure(opt.main, "small.mlir", "--run-reproducer")


def test_one_ulp_counts_where_ops_are_exact(plant):
    def by_reciprocal(op):
        return (Value(op.operands[0]) * (1 / 7)).ir

    plant("fx.div", by_reciprocal)
    x = torch.randn(64)
    with pytest.raises(fxmlir.CompileError, match="diverges from eager by 1 ULP in 'div'"):
        build(lambda x: x / 7, (x,), verify=True)(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_divergence_however_it_is_amplified(dtype):
    def f(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred.sum(-1), (x.sigmoid() * 1e5).round().int(), F.gelu(x * 3)

    x = torch.randn(32, 1000).to(dtype)
    fast = build(f, (x,), verify=True)
    assert dtype is torch.bfloat16 or not torch.equal(fast(x)[1], f(x)[1])
    fast(x)
    assert all(module.runs for module in fast.modules() if isinstance(module, Check))


def overwritten_between_kernels(x, cache):
    old = x.flip(0).neg().split(2)[0].max(0)[0]
    x.cumsum_(0)
    cache[1:].mul_(old)
    hidden = (x @ cache.T).relu_()
    return old * x + cache.sum(), hidden.add_(1)


def test_verify_follows_mutation(plant):
    inputs = torch.randn(4, 6), torch.randn(3, 6)
    fast = build(overwritten_between_kernels, inputs, native=None, verify=True)
    compare(copy.deepcopy(fast), overwritten_between_kernels, inputs)
    plant("fx.mul", lambda op: (Value(op.operands[0]) + Value(op.operands[1])).ir)
    with pytest.raises(fxmlir.CompileError, match=r"diverges from eager by .* in 'mul_'"):
        build(overwritten_between_kernels, inputs, native=None, verify=True)(*duplicate(inputs))


def test_verify_of_a_graph_that_was_fused_before():
    def f(x):
        halves = ((x * x).cumsum(0) + x.neg()).reshape(x.shape[1], x.shape[0])
        return halves.sin() * halves.numel(), x.abs().cumsum(1).reshape(-1, x.shape[0]).cos()

    x, both = torch.randn(3, 5), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    once = build(f, (x,), native=None, dynamic_shapes=(both,), bypass_ops=["sin", "cos", "add"])
    twice, info = fxmlir.fuse(once, strict=True, verify=True)
    assert info.num_matches
    compare(twice, f, (torch.randn(5, 7),))


def test_a_value_that_only_kernels_read_is_checked_where_it_is_made(plant):
    plant("fx.tanh", as_identity)

    def f(x):
        shared = x.tanh()
        return shared.cos().msort() * shared.sin()

    x = torch.randn(8)
    with pytest.raises(fxmlir.CompileError, match=r"ULPs in '(tanh|cos)'"):
        build(f, (x,), native=["msort"], verify=True)(x)


def test_verify_covers_the_backward_graph_of_torch_compile(plant):
    plant("fx.cos", as_identity)
    options = {"verify": True, "strict": True}
    loss = torch.compile(lambda x: x.sin().sum(), backend="fxmlir", options=options)
    total = loss(torch.randn(8, requires_grad=True))
    with pytest.raises(fxmlir.CompileError, match=r"it computes .*cos"):
        total.backward()


def test_the_manuals_case(capsys):
    manual = (Path(__file__).parents[2] / "docs/debugging.md").read_text()
    source = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    Path("model.py").write_text(source.replace("mylib", "manual"))
    runpy.run_path(os.path.abspath("model.py"), run_name="__main__")
    cli.main(["explain", "model.pt2"])
    digits = re.compile(r"(?<=_)[0-9a-f]{4}\b")
    assert digits.sub("", capsys.readouterr().out) in digits.sub("", manual)
    message = failure(cli.main, "verify", "model.pt2", "--dump-dir", "dumps")
    assert re.search(r"model\.py:27: error: kernel_\w+ diverges .* in 'clamp'", message)
    flags = ["--decompose", "--verify-numerics"]
    assert reduced("dumps/graph-000/reproducer.mlir") == (["custom.manual.rms_norm.default"], flags)

    Path("model.py").write_text(
        source.replace(".sqrt() + eps)", " + eps).sqrt()").replace("mylib", "manual")
    )
    opt.main(["small.mlir", "--import", "model.py", "--run-reproducer"])
    assert "no divergence from eager in 1 kernel" in capsys.readouterr().out


# Reproducers


def raise_an_error(op):
    raise IndexError("planted")


def make_invalid_ir(op):
    return ops.create("fx.reduce", [op.result.type], [op.operands[0]]).result


@pytest.mark.parametrize(
    ("bug", "problem"),
    [(raise_an_error, "failed: IndexError: planted"), (make_invalid_ir, "left invalid IR")],
)
def test_a_failing_pass_leaves_a_reproducer(bug, problem, plant):
    plant("fx.abs", bug)
    with pytest.raises(fxmlir.CompileError, match=f"the pass 'canonicalize' {problem}") as caught:
        fxmlir.compile(Model(), (torch.randn(4, 16),), strict=True, dump_dir="dumps")
    path, flag = replay_command(str(caught.value))
    assert problem in Path(path).with_name("index.html").read_text()
    assert f"the pass 'canonicalize' {problem}" in failure(opt.main, path, flag)
    assert reduced(path) == (["aten.abs.default"], ["--decompose", "--canonicalize"])


def test_a_failing_kernel_leaves_a_reproducer(monkeypatch):
    def refuse(text, *rest, build=targets.build):
        if '"fx.atan"' in text and '"fx.reduce"' in text:
            raise RuntimeError("planted")
        return build(text, *rest)

    def f(x):
        return ((x * 3).atan() + x).amax(1) * 5

    monkeypatch.setattr(targets, "build", refuse)
    with pytest.raises(fxmlir.CompileError, match="did not compile: planted") as caught:
        fxmlir.compile(f, (torch.randn(3, 4),), dynamic_shapes=({0: Dim.DYNAMIC},), strict=True)
    path, flag = replay_command(str(caught.value))
    assert "did not compile: planted" in failure(opt.main, path, flag)
    names, flags = reduced(path)
    assert set(names) == {"fx.read", "fx.atan", "fx.reduce", "fx.materialize"}
    assert flags[-1] == "--emit=llvm"


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_reduce_follows_a_crash(plant):
    plant("fx.floor", lambda op: os.kill(os.getpid(), signal.SIGKILL))
    steps = enumerate(["neg", "exp", "floor", "abs", "sin"])
    body = "".join(f'%v{i + 1} = "fx.{name}"(%v{i}) : (!t) -> !t\n' for i, name in steps)
    text = f"!t = tensor<4xf32>\nfunc.func @f(%v0: !t) -> !t {{\n{body}return %v5 : !t\n}}"
    Path("crash.mlir").write_text(text)
    names, flags = reduced("crash.mlir", "--cse", "--canonicalize")
    assert (names, flags) == (["fx.read", "fx.floor", "fx.materialize"], ["--canonicalize"])
    assert "// it crashes with SIGKILL" in Path("small.mlir").read_text()
