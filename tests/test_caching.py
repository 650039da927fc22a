"""AOTAutograd's cache, cache artifacts and `aot_compile`."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import assert_same
from torch._dynamo.utils import counters

import fxmlir
from fxmlir.dynamo import caching
from fxmlir.dynamo.compiler import Compiler
from fxmlir.passes.decompose.custom import DECOMPOSITIONS
from fxmlir.pipeline import registry

randn = torch.randn


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    transforms = dict(registry.TRANSFORMS)
    yield
    registry.TRANSFORMS.clear()
    registry.TRANSFORMS.update(transforms)


@pytest.fixture
def afresh(caplog):
    """Compiles and calls as a new process would. Gives the result, the hits and the reports."""

    def call(function, *inputs, dynamic=False, then=lambda result: result, **options):
        torch.compiler.reset()
        counters.clear()
        caplog.clear()
        options = {"strict": True, **options}
        fast = torch.compile(function, backend="fxmlir", dynamic=dynamic, options=options)
        with caplog.at_level(logging.DEBUG, "fxmlir"):
            result = then(fast(*inputs))
        reports = [record.report for record in caplog.records if hasattr(record, "report")]
        assert reports and all(report.calls for report in reports)
        return result, counters["aot_autograd"]["autograd_cache_hit"], reports

    return call


def scaled(x):
    return (x * torch.tensor([1.0, 2.0, 3.0])).softmax(-1)[1:].t()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hit_gives_the_same_kernels_and_answers(dynamic, afresh):
    _, hits, reports = afresh(scaled, randn(5, 3), dynamic=dynamic)
    assert hits == 0
    result, hits, again = afresh(scaled, x := randn(5 + 4 * dynamic, 3), dynamic=dynamic)
    assert hits == 1
    assert [(c.kernel, c.sources) for c in again[0].calls] == [
        (c.kernel, c.sources) for c in reports[0].calls
    ]
    assert_same(result, scaled(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_hits_and_may_retain_its_graph(dynamic, afresh):
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.GELU(), torch.nn.LayerNorm(6))
    x, weights = randn(4, 6), list(model.parameters())

    def twice(result):
        loss = result.sin().sum()
        return [torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2)]

    for expected in (0, 1):
        gradients, hits, reports = afresh(model, x, dynamic=dynamic, then=twice)
        assert (hits, len(reports)) == (expected, 2)
        torch.testing.assert_close(gradients, twice(model(x)))


def test_the_key_has_our_options_and_version(afresh, monkeypatch, tmp_path):
    x = randn(5, 3)
    assert [afresh(scaled, x, numerics=n)[1] for n in ("eager", "fast", "fast")] == [0, 0, 1]
    assert afresh(scaled, x, transforms={"fuse_addmm": {"enabled": False}})[1] == 0
    assert afresh(scaled, x, dump_dir=tmp_path / "dumps")[1] == 1
    assert (tmp_path / "dumps/graph-000/report.json").exists()
    monkeypatch.setattr(caching, "_version", lambda: "the next")
    assert afresh(scaled, x)[1] == 0


def test_a_hit_freezes_todays_weights(afresh):
    for expected in (0, 1):
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
        model.append(torch.nn.Softmax(1))[1].running_mean.normal_()
        with torch.no_grad():
            result, hits, reports = afresh(model, x := randn(2, 3, 8, 8), freeze=True)
            assert hits == expected and reports[0].folded_bytes
            torch.testing.assert_close(result, model(x))


@torch.library.custom_op("caching::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def test_a_hit_uses_todays_decompositions_and_patterns(afresh, monkeypatch):
    def f(x):
        return opaque(x).sin().exp()

    x = randn(4)
    for n in (1, 2):
        monkeypatch.setitem(DECOMPOSITIONS, "caching.opaque.default", lambda x, n=n: x * n)
        fxmlir.register_pattern(lambda x: x.exp(), lambda x, n=n: x + n, [x], name="mine")
        result, hits, _ = afresh(f, x, transforms={"mine": {}})
        assert hits == n - 1
        assert_same(result, (x * n).sin() + n)


def test_a_transform_of_fx_graphs_always_gets_a_fresh_trace(afresh):
    info = fxmlir.TransformInfo(has_valid_shapes=True)
    fxmlir.register_transform("mine")(lambda graph, _: (graph, info))
    changes = {"mine": {"stage": "export"}}
    assert [afresh(scaled, randn(5, 3), transforms=changes)[1] for _ in range(2)] == [0, 0]


def test_a_hit_is_given_up_if_compiling_it_adds_a_guard(afresh, monkeypatch):
    """Dynamo would not see that guard, so the graph would run at sizes that it is not for."""
    transform = Compiler.transform

    def if_short(self, graph):
        x = graph.graph.find_nodes(op="placeholder")[-1].meta["val"]
        assert x.shape[0] < 8
        return transform(self, graph)

    assert [afresh(scaled, randn(5, 3), dynamic=True)[1] for _ in range(2)] == [0, 1]
    monkeypatch.setattr(Compiler, "transform", if_short)
    assert afresh(scaled, randn(5, 3), dynamic=True)[1] == 0


SCRIPT = """
import pathlib, sys, torch, fxmlir
from torch._dynamo.utils import counters

role, folder, home = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3]
assert fxmlir.__file__ == home

def f(x):
    return (x.sin() * 2).softmax(-1)

def g(x):
    return x.cos().exp().sum(-1)

x, options = torch.randn(3, 8), {"strict": True, "bypass_ops": ["cos"]}
if role == "second":
    torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())
torch.testing.assert_close(torch.compile(f, backend="fxmlir", options=options)(x), f(x))
print(counters["aot_autograd"]["autograd_cache_hit"])
if role == "first":
    (folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    with torch._dynamo.config.patch(enable_aot_compile=True):
        fast = torch.compile(g, backend="fxmlir", fullgraph=True, dynamic=True, options=options)
        ahead = fast.aot_compile(((x,), {}))
    ahead.save_compiled_function(str(folder / "g"))
else:
    with (folder / "g").open("rb") as stream:
        ahead = torch.compiler.load_compiled_function(stream)
torch.testing.assert_close(ahead(x := torch.randn(5, 7)), g(x))
"""


def test_a_second_process_loads_artifacts_and_a_compiled_function(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    for role, hits in (("first", "0"), ("second", "1")):
        changes = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / role), "TORCH_LOGS": "+fxmlir"}
        done = subprocess.run(
            [sys.executable, script, role, tmp_path, Path(fxmlir.__file__)],
            env=os.environ | changes,
            capture_output=True,
            text=True,
            check=False,
        )
        assert (done.returncode, done.stdout.strip()) == (0, hits), done.stderr
        assert (
            done.stderr.count("1 kernels, called 1 times") == 2
        )  # `TORCH_LOGS` prints each report
        assert "aten.cos.default  is in bypass_ops" in done.stderr
