"""`profile`, `--pipeline`, and kernels' labels. A time that is asserted is a made-up clock's."""

import json
import re
import types
from pathlib import Path

import pytest
import torch
from harness import CUDA, build, report_of
from torch.export import Dim
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import fxmlir
from fxmlir.diagnosis import stopwatch, timing
from fxmlir.dialects.core import attributes
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import program, sources
from fxmlir.profiling import profile
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.plan.runs import RunSite
from fxmlir.tools import cli

ARCHIVES = Path(__file__).parents[1] / "archives"


@pytest.fixture(autouse=True)
def brief(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "_ROUNDS", range(5, 6))


pytestmark = pytest.mark.usefixtures("made_up_machine")


class Clock(torch.overrides.TorchFunctionMode):
    """A microsecond passes at each reading, and for each element of a `sin` or a native call."""

    now = 0.0

    def read(self):
        self.now += 1e-6
        return self.now

    def __torch_function__(self, func, classes, args=(), kwargs=None):
        if func is torch.ops.aten.sin.default and type(args[0]) is torch.Tensor:
            self.now += 1e-6 * args[0].numel()
        return func(*args, **kwargs or {})


CLOCK = Clock()


@pytest.fixture
def made_up_time(monkeypatch):
    def call(site, module, integers, tensors, call=RunSite.call):
        CLOCK.now += 1e-6 * sum(x.numel() for x in tensors)
        return call(site, module, integers, tensors)

    monkeypatch.setattr(RunSite, "call", call)
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=CLOCK.read))


def line_of(text):
    lines = Path(__file__).read_text().splitlines()
    return f"{__file__}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def failure(*argv):
    with pytest.raises(SystemExit) as stop:
        cli.main(list(map(str, argv)))
    return stop.value.code


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(16, 16, False), torch.nn.LayerNorm(16)

    def forward(self, x):
        y = self.norm(x + self.linear(x))
        return y.msort().relu()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path, shapes = tmp_path_factory.mktemp("program") / "model.pt2", ({0: Dim.DYNAMIC},)
    example = torch.export.export(Model(), (torch.randn(4, 16),), dynamic_shapes=shapes)
    torch.export.save(example, path)
    return path


def planted(x, wide):
    x = x.neg().msort()
    x = (x[:, None] * wide).sin().sum(-1)  # thousands of sines, beside steps of four elements
    return x.msort().abs()


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_it_names_the_slow_kernel(device, made_up_time):
    """A GPU's events keep real time."""
    wide = torch.randn(1 << 10 if device == "cpu" else 1 << 26, device=device)
    fast = fxmlir.compile(planted, inputs := (torch.randn(4, device=device), wide))
    with CLOCK:
        found = profile(fast, inputs)
    slowest = found.rows[0]
    assert re.fullmatch(r"mul_sin_sum_[0-9a-f]{4}", slowest.name)
    assert slowest.sources == (line_of("* wide).sin()"),)
    assert slowest.nodes[-2:] == ("sin", "sum_1")
    assert max(found.steps, key=lambda step: step.eager_seconds) == slowest
    assert sum(step.share for step in found.steps) == pytest.approx(1)
    assert slowest.name in str(found).splitlines()[1]


@torch.library.custom_op("test_profile::nap", mutates_args=())
def nap(x: torch.Tensor) -> torch.Tensor:
    CLOCK.now += 0.03
    return x.clone()


nap.register_fake(torch.empty_like)


def test_it_names_a_slow_op_in_a_nested_graph(made_up_time):
    def f(x):
        with torch.no_grad():
            y = nap(x.exp())
        return y.sin()

    slowest = profile(f, (torch.randn(4, requires_grad=True),)).rows[0]
    assert (slowest.name, slowest.kernel) == ("test_profile.nap.default", None)
    assert min(slowest.seconds, slowest.eager_seconds) >= 0.03


class SlowToUnpack:
    def __init__(self, x):
        self.x = x

    def unpack(self):
        CLOCK.now += 0.03
        return [self.x], None


pytree.register_pytree_node(
    SlowToUnpack,
    SlowToUnpack.unpack,
    lambda leaves, _: SlowToUnpack(*leaves),
    flatten_with_keys_fn=lambda box: ([(pytree.GetAttrKey("x"), box.x)], None),
)


def test_the_first_step_does_not_pay_for_entering_the_call(made_up_time):
    found = profile(lambda box: box.x.exp(), (SlowToUnpack(torch.randn(4)),))
    (step,) = found.steps
    assert max(step.seconds, step.eager_seconds) < 0.03 <= min(found.seconds, found.eager_seconds)


def test_the_command_takes_programs_archives_and_inputs(exported, capsys):
    def steps(*argv):
        cli.main(["profile", "--json", *map(str, argv)])
        found = json.loads(capsys.readouterr().out)
        assert all(step["seconds"] > 0 < step["eager_seconds"] for step in found["steps"])
        assert min(found["seconds"], found["eager_seconds"], found["copy_bytes_per_second"]) > 0
        return [(s["name"][:12], s["nodes"], s["bytes"], s["sources"]) for s in found["steps"]]

    def expected(rows):
        tensor, first, last = rows * 16 * 4, line_of("y = self.norm("), line_of("y.msort().relu")
        return [
            ("aten.linear.", ["linear"], 2 * tensor + 16 * 16 * 4, [first]),
            ("add_layer_no", ["add", "layer_norm"], 3 * tensor + 2 * 16 * 4, [first]),
            ("aten.msort.d", ["msort"], 2 * tensor, [last]),
        ]

    fxmlir.save(fxmlir.fuse(torch.export.load(exported))[0], "fused.pt2")
    torch.save(torch.randn(9, 16), "inputs.pt")
    assert steps(exported)[:3] == steps("fused.pt2")[:3] == expected(4)
    assert steps("fused.pt2", "--inputs", "inputs.pt")[:3] == expected(9)

    cli.main(["profile", str(exported), "--freeze", "--dump-dir", "dumps"])
    header, *rows, call, copy = capsys.readouterr().out.split("what to try:")[0].splitlines()
    assert header.split()[:3] == ["share", "time", "eager"]
    assert all(re.match(r" *[\d.]+% .*/s +\d+% \w+ +1  .*\[4,16\].*\.py:\d+", x) for x in rows)
    assert call.startswith("a call on cpu takes") and copy.startswith("a large copy moves")
    assert len(json.loads(Path("dumps/graph-000/profile.json").read_text())["rows"]) == len(rows)


def test_an_archive_without_its_original_ops_has_no_eager_times(capsys):
    cli.main(["profile", str(ARCHIVES / "format-1.pt2"), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert {found["eager_seconds"], *(row["eager_seconds"] for row in found["rows"])} == {None}
    assert all(re.fullmatch(r"(?!kernel)\w+_[0-9a-f]{4}", row["name"]) for row in found["rows"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_leaves_state_as_it_was(mode):
    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("position", torch.zeros(1, dtype=torch.long))

        def forward(self, cache, x):
            cache.index_copy_(0, self.position, x + torch.rand_like(x))
            self.position.add_(1)  # a third call would be out of range
            return cache.sum(0)

    with mode():
        model, inputs = Cached(), (torch.zeros(2, 4), torch.ones(1, 4))
        fast, generator = fxmlir.compile(model, inputs), torch.get_rng_state()
        assert profile(fast, inputs).steps
    assert not (model.position.any() or inputs[0].any())
    assert torch.equal(generator, torch.get_rng_state())


def test_bad_requests(exported):
    fast = fxmlir.compile(torch.nn.ReLU(), inputs := (torch.ones(3),))
    with pytest.raises(TypeError, match="needs inputs"):
        profile(Model())
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        profile(fast, inputs[0])
    with pytest.raises(ValueError, match="fused already, so freeze cannot"):
        profile(fast, inputs, freeze=True)
    with pytest.raises(ValueError, match="with verify=True"):
        profile(torch.nn.ReLU(), inputs, verify=True)
    with pytest.raises(fxmlir.CompileError, match="not meta or fake"):
        profile(torch.nn.ReLU(), (torch.ones(3, device="meta"),))
    fxmlir.save(fast, "fused.pt2")
    assert "--pipeline cannot apply" in failure("profile", "fused.pt2", "--pipeline", "a.yaml")
    assert "--freeze cannot apply" in failure("explain", "fused.pt2", "--freeze")
    torch.save(torch.ones(2), "wrong.pt")
    assert "does not run on these" in failure("profile", exported, "--inputs", "wrong.pt")
    assert "No such file" in failure("profile", "absent.pt2")


def test_inputs_that_run_no_kernel_are_refused():
    def f(x):
        return x.squeeze(0).sin().sum(0)

    fast = build(f, (torch.randn(3, 4),), dynamic_shapes=({0: Dim.DYNAMIC},))
    with pytest.raises(fxmlir.CompileError, match="no kernel runs on these inputs"):
        profile(fast, (torch.randn(1, 4),))


def test_each_command_takes_a_pipeline(exported, capsys):
    Path("mine.yaml").write_text("transforms: {mlir_elementwise_fusion: {bypass_ops: [aten.relu]}}")
    expected = {
        "explain": "aten.relu.default  is in bypass_ops",
        "verify": "no divergence from eager in 1 kernel call(s)",
        "profile": "aten.relu.default",
    }
    for command, text in expected.items():
        cli.main([command, str(exported), "--pipeline", "mine.yaml"])
        assert text in capsys.readouterr().out
        assert "No such file" in failure(command, exported, "--pipeline", "absent.yaml")
    for model, inputs in ((torch.export.load(exported), None), (Model(), (torch.ones(4, 16),))):
        found = profile(model, inputs, pipeline=fxmlir.Pipeline.from_yaml("mine.yaml"))
        assert found.steps[-1].name == "aten.relu.default"


# Labels


def add_and_norm(x, y):
    return F.layer_norm((x + y).view(-1, 8), (8,))


def test_reports_dumps_and_the_profiler_show_a_label():
    inputs = torch.randn(2, 4, 8), torch.randn(8)
    fast = build(add_and_norm, inputs, dump_dir="dumps")
    (call,) = report_of(fast).calls
    assert call.label == f"add_layer_norm_{call.kernel.removeprefix('kernel_')[:4]}"
    assert f"1 x {call.label} " in str(report_of(fast))
    assert json.loads(report_of(fast).to_json())["kernels"] == {call.kernel: 1}
    assert Path(f"dumps/graph-000/{call.label}.ll").exists()
    assert f"// {call.label}, test_profile.py" in next(Path().glob("*/*/*-fuse.mlir")).read_text()
    assert f"torch.ops.fxmlir.{call.kernel}" in fast.code

    fxmlir.save(fast, "fused.pt2")
    loaded = fxmlir.load("fused.pt2")
    assert report_of(loaded).calls[0].label == call.label
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), torch.profiler.profile() as profiler:
            loaded(*(x.clone() for x in inputs))
        assert [event.name for event in profiler.events()].count(call.label) == 1


def test_a_gpu_function_is_named_for_its_ops():
    inputs = torch.randn(2, 3, 8), torch.randn(8)
    fast = build(add_and_norm, inputs, target="simulate", dump_dir="dumps")
    (call,) = report_of(fast).calls
    ptx = Path(f"dumps/graph-000/{call.label}.ptx").read_text()
    assert f".entry add_layer_norm_{call.kernel}" in ptx
    torch.testing.assert_close(fast(*inputs), add_and_norm(*inputs))


def test_a_list_ops_kernel_is_labelled_by_what_it_computes():
    def f(a, b):
        return torch._foreach_sqrt(torch._foreach_mul([a, b], [a, b]))

    (call,) = report_of(build(f, (torch.randn(5), torch.randn(9)))).calls
    assert re.fullmatch(r"mul_sqrt_[0-9a-f]{4}", call.label)


def test_labels_differ_and_hold_none_of_a_users_punctuation():
    text = kernels.named(
        report_of(build(lambda x: x.asin(), (torch.ones(5),))).calls[0].kernel
    ).text
    names = ["kernel_abcd000000000000", "kernel_abcd000000000001", "kernel_ffff000000000000"]
    with ir_context():
        modules = [ir.Module.parse(text.replace('"asin"', '"up/../\\22x"')) for _ in names]
        functions = [program.kernels(module.operation)[0] for module in modules]
        for function, name in zip(functions, names, strict=True):
            attributes.put(function, "sym_name", name)
        labels = sources.kernel_labels(functions)
    assert list(labels.values()) == ["up_abcd000000000000", "up_abcd000000000001", "up_ffff"]
