"""`save` and `load`."""

import copy
import json
import re
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import pytest
import torch
from archives import attending, every_op, newer_ops, released
from archives.writing_blocks import WritingBlocks
from harness import assert_same, build, compare, natively, report_of
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

import fxmlir
from fxmlir import archive
from fxmlir.dialects import fx
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import program
from fxmlir.passes.fuse.outline import kernel_name
from fxmlir.runtime.kernel import kernels

randn = torch.randn
ARCHIVES = Path(__file__).parents[1] / "archives"


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.table = torch.arange(4.0)

    def forward(self, x, mode, *, extra):
        self.calls += 1
        with torch.no_grad():
            y = self.second(self.first(x).sin()) * self.table + extra["bias"]
        y = torch.cond(y.sum() > 0, lambda y: y.exp() + 1, lambda y: y.abs() * 2, (y,))
        return {"y": y.softmax(-1) * self.calls, mode: x.shape[0]}


def arguments(rows):
    return (randn(rows, 4), "rows"), {"extra": {"bias": randn(rows, 1)}}


@torch.no_grad()
def test_round_trip_keeps_the_signature_the_state_and_the_guards(tmp_path):
    module, rows = Stateful(), Dim("rows", max=64)
    shapes = {"x": {0: rows}, "mode": None, "extra": {"bias": {0: rows}}}
    fast = fxmlir.compile(module, *arguments(3), dynamic_shapes=shapes, strict=True)
    fxmlir.save(fast, tmp_path / "first model.bin")
    fxmlir.save(fxmlir.load(tmp_path / "first model.bin"), tmp_path / "second.pt2")
    loaded = fxmlir.load(str(tmp_path / "second.pt2"))
    assert module.calls == 0
    for args, kwargs in map(arguments, (1, 3, 64)):
        assert_same(loaded(*args, **kwargs), module(*args, **kwargs))
    assert report_of(loaded) == report_of(fast)
    assert loaded.first.weight.data_ptr() == loaded.second.weight.data_ptr()
    for args, kwargs in (arguments(65), (arguments(2)[0], arguments(3)[1])):
        with pytest.raises(AssertionError, match="Guard failed"):
            loaded(*args, **kwargs)


def norm(x, y):
    return (x + y).flatten(1).softmax(-1), x.mT * 2


@pytest.mark.parametrize("target", ["cpu", "interpret"])
@pytest.mark.parametrize("trace", ["export", "make_fx"])
def test_what_fuse_gives_can_be_saved(trace, target, tmp_path):
    inputs = randn(3, 5, 2).mT, randn(5)
    graph = make_fx(norm, tracing_mode="fake")(*inputs)
    fused, _ = fxmlir.fuse(export(graph, inputs) if trace == "export" else graph, target=target)
    fxmlir.save(fused, tmp_path / "model.pt2")
    loaded = fxmlir.load(tmp_path / "model.pt2")
    assert ("interpret" in loaded.code, "fxmlir.kernel_" in loaded.code) == (target != "cpu", True)
    compare(loaded, norm, inputs, target)


def test_a_size_as_an_input(tmp_path):
    def f(x, count):
        return x[:count].exp() + count

    fast = build(f, (randn(9), 3), dynamic_shapes=(None, Dim.DYNAMIC))
    fxmlir.save(fast, tmp_path / "model.pt2")
    compare(fxmlir.load(tmp_path / "model.pt2"), f, (randn(9), 5))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.pt2"
    fxmlir.save(build(torch.nn.LayerNorm(256), (randn(2, 256),)), path)
    return path


def edited(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def test_bad_files(saved, tmp_path):
    path, data = tmp_path / "bad.pt2", saved.read_bytes()

    def refused(message):
        with pytest.raises(ValueError, match=f"(?s)bad.pt2.*{message}"):
            fxmlir.load(path)

    for content in (b"", b"text", data[: len(data) // 2], data[:-200]):
        path.write_bytes(content)
        refused("truncated")
    path.write_bytes(data.replace(b"\0\0\x80\x3f" * 256, b"\0\0\0\x40" * 256))
    refused("fails its checksum")
    torch.export.save(export(torch.nn.ReLU(), (randn(2),)), path)
    refused("not written by fxmlir.save")
    newer = json.dumps({"format": archive.FORMAT + 1}).encode()
    edited(saved, path, lambda name, old: newer if name.endswith("fxmlir.json") else old)
    refused(f"has format {archive.FORMAT + 1}")
    edited(saved, path, lambda name, old: old.replace(b"torch.ops.fxmlir.", b"torch.ops.mylib."))
    refused("mylib.*custom ops")
    with pytest.raises(FileNotFoundError):
        fxmlir.load(tmp_path / "nowhere.pt2")


def every_primitive(x, ids, cache):
    """What tests/archives/format-*.pt2 hold. It must not change."""
    rows = x[ids].flip(1) // 0.25
    cache[:2] += rows[:2].amax(1, keepdim=True)
    both = torch.cat([rows.T, torch.arange(rows.shape[0])[None]]).bfloat16()
    return torch.where(both > 0, both.view(torch.int16), 3), x.reshape(-1, 2).log_softmax(0)


@pytest.mark.parametrize("version", range(1, archive.FORMAT + 1))
def test_every_format_still_loads(version):
    loaded = fxmlir.load(ARCHIVES / f"format-{version}.pt2")
    compare(loaded, every_primitive, (randn(6, 4), torch.tensor([5, 0, 2, 2, 1]), randn(3, 1)))
    assert report_of(loaded).calls


def test_each_op_is_in_an_archive():
    held = set()
    names = "every-op-format-1.pt2", "newer-ops-format-2.pt2", "attending-format-3.pt2"
    for version, name in enumerate(names, 1):
        with zipfile.ZipFile(ARCHIVES / name) as file:
            manifest = json.loads(file.read("archive/extra/fxmlir.json"))
        assert manifest["format"] == version
        held |= set(re.findall(r'"(fx\.\w+)"\(', "".join(manifest["kernels"])))
    assert held == {*fx.CHECKS, *fx.WRITES}


def test_format_3_with_attention_and_packed_weights():
    loaded = fxmlir.load(ARCHIVES / "attending-format-3.pt2")
    assert [entry.op for entry in report_of(loaded).native] == ["aten.randint.low"]
    with torch.no_grad():
        compare(loaded, attending.Attending(), attending.inputs(9))


class Shifted(torch.nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x * 2 + torch.tensor([self.by, -self.by])


class WithConstants(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(Shifted(1.0), Shifted(10.0))

    def forward(self, x):
        return (self.layers(x + torch.tensor([100.0, 0.0])) * torch.tensor([3.0, 5.0])).squeeze()


def test_the_original_ops_find_the_constants_that_saving_renames(tmp_path):
    model = WithConstants()
    fast = build(model, (randn(4, 2),), dynamic_shapes=({0: Dim("rows")},))
    x = randn(1, 2)
    for _ in range(2):
        fxmlir.save(fast, tmp_path / "constants.pt2")
        fast = fxmlir.load(tmp_path / "constants.pt2")
        assert report_of(fast).fallbacks
        assert_same(fast(x), model(x))


def test_format_2_with_the_newer_ops():
    loaded = fxmlir.load(ARCHIVES / "newer-ops-format-2.pt2")
    assert report_of(loaded).calls and not report_of(loaded).native
    compare(loaded, newer_ops.newer_ops, newer_ops.inputs(7))


def test_format_1_with_every_op():
    loaded = fxmlir.load(ARCHIVES / "every-op-format-1.pt2")
    assert report_of(loaded).calls and not report_of(loaded).native
    x, y, ids, cache = inputs = every_op.inputs(7)
    compare(loaded, every_op.every_op, inputs)
    with pytest.raises(IndexError):
        loaded(x, y, ids + 7, cache)


@pytest.mark.parametrize("name", ["network-format-1", "network-format-2", "frozen-format-2"])
@torch.no_grad()
def test_what_each_release_wrote(name, tmp_path):
    loaded, model = fxmlir.load(ARCHIVES / f"released-{name}.pt2"), released.network()
    assert report_of(loaded).calls and not loaded.training
    for module in (loaded, saved_and_loaded(loaded, tmp_path)):
        with natively():
            assert_same(module(x := randn(4, 3, 6, 6)), model(x))
    if name == "network-format-2":
        assert_same(loaded(x[:1]), model(x[:1]))
    if name != "frozen-format-2":
        with pytest.raises(RuntimeError, match="compiled in eval mode"):
            loaded.train()(x)


@torch.no_grad()
def test_the_library_calls_of_format_2_become_aten_ops(tmp_path):
    loaded = fxmlir.load(ARCHIVES / "released-residual-format-2.pt2")
    model = released.with_fixed_weights(released.Residual())
    assert sum(entry.op.startswith("fxmlir_library.") for entry in report_of(loaded).native) == 4
    assert "fxmlir_library" not in loaded.code
    x = randn(2, 1, 7, 7)
    x[0, 0, 0, 0] = torch.nan
    for module in (loaded, saved_and_loaded(loaded, tmp_path)):
        assert_same(module(x), model(x))
        assert_same(module(x.mT), model(x.mT), strides=False)


def test_a_wrong_kernel_of_format_2_is_made_again():
    loaded = fxmlir.load(ARCHIVES / "released-overwriting-format-2.pt2")
    model = released.Overwriting()
    assert report_of(loaded).calls and not report_of(loaded).native
    compare(loaded, model, model.inputs())


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_format_1_refuses_a_call_that_it_cannot_answer(is_saved_again, tmp_path):
    def load(name):
        loaded = fxmlir.load(ARCHIVES / f"released-{name}-format-1.pt2")
        return saved_and_loaded(loaded, tmp_path) if is_saved_again else loaded

    squeezed, reshaped, network = map(load, ("squeezed", "reshaped", "network"))
    compare(squeezed, released.Squeezed(), (randn(2, 6),))
    compare(reshaped, released.Reshaped(), (randn(4, 6),))
    for rows in (0, 1):
        with pytest.raises(RuntimeError, match=r"x.shape\[0\] of 2 or more.* format 1"):
            squeezed(randn(rows, 6))
    with pytest.raises(RuntimeError, match="other strides than x has"):
        reshaped(randn(6, 4).T)
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match=r"no autocast.* format 1"):
        network(randn(4, 3, 6, 6))


@pytest.mark.parametrize("step", ["zipfile.ZipFile.testzip", "fxmlir.torch_internals.deserialize"])
def test_a_load_that_runs_out_of_memory_says_so(step):
    def allocate(*_):
        return bytearray(1 << 60) if "zip" in step else torch.empty(1 << 50)

    with mock.patch(step, allocate), pytest.raises((MemoryError, RuntimeError)) as caught:
        fxmlir.load(ARCHIVES / "format-2.pt2")
    assert isinstance(caught.value, MemoryError) or "can't allocate memory" in str(caught.value)


def saved_and_loaded(module, folder):
    fxmlir.save(module, folder / "model.pt2")
    return fxmlir.load(folder / "model.pt2")


# Blocks that only write


class NestedBlocks(WritingBlocks):
    def forward(self, x):
        with torch.no_grad():
            with torch.autocast("cpu"):
                self.average.add_(x.mean(0))
            self.calls.add_(1)
        y = x - self.average
        with torch.no_grad():
            self.calls.mul_(2)
        return y * self.calls


def assert_same_over_calls(loaded, eager):
    assert report_of(loaded).calls
    for x in randn(3, 2, 3):
        assert_same(loaded(x), eager(x))
        assert_same((loaded.average, loaded.calls), (eager.average, eager.calls))


@pytest.mark.parametrize("model", [WritingBlocks, NestedBlocks])
def test_blocks_that_only_write(model, tmp_path):
    loaded = saved_and_loaded(build(model(), (randn(2, 3),), native=None), tmp_path)
    assert_same_over_calls(saved_and_loaded(loaded, tmp_path), model())
    with zipfile.ZipFile(tmp_path / "model.pt2") as file:  # so loading needs no patched copy
        graph = json.loads(file.read("archive/models/model.json"))["graph_module"]["graph"]
    assert all(node["outputs"] for node in graph["nodes"] if "higher_order" in node["target"])


def test_format_1_with_blocks_that_have_no_result():
    assert_same_over_calls(fxmlir.load(ARCHIVES / "writing-blocks-format-1.pt2"), WritingBlocks())


def test_buffers_of_one_byte_stay_apart(tmp_path):
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("ones", "twos"):
                self.register_buffer(name, torch.tensor(201, dtype=torch.uint8))

        def forward(self, x):
            self.ones.add_(1)
            self.twos.add_(2)
            return x * self.ones + self.twos

    x = randn(3)
    assert_same(saved_and_loaded(build(Counts(), (x,)), tmp_path)(x), Counts()(x))


# Strides


def total(x, more):
    return x.sin().sum(1) + more["y"].cos().sum(1)


def test_an_example_that_was_a_slice_adds_no_guard(tmp_path):
    rows = {0: Dim("rows")}
    examples = randn(4, 8)[:, :3], {"y": randn(4, 2, 5)[:, 0]}
    loaded = fxmlir.compile(total, examples, dynamic_shapes=(rows, {"y": rows}), strict=True)
    for _ in range(2):
        loaded = saved_and_loaded(loaded, tmp_path)
        assert report_of(loaded).calls
        for x in (randn(6, 3), randn(6, 8)[:, :3], randn(3, 6).T):
            compare(loaded, total, (x, {"y": randn(6, 5)}))


def test_a_guard_on_strides_that_the_module_has_is_kept(tmp_path):
    def branch(x, more):
        return total(x, more) * (2 if more["y"].is_contiguous() else 3)

    x, y = randn(4, 8)[:, :3], randn(7, 9)[:4, :5]
    shapes = ({0: Dim("rows")}, {"y": {0: Dim.DYNAMIC}})
    fast = fxmlir.compile(branch, (x, {"y": y}), dynamic_shapes=shapes, strict=True)
    for module in (fast, saved_and_loaded(fast, tmp_path)):
        assert report_of(module).calls
        compare(module, branch, (x.contiguous(), {"y": y}))
        with pytest.raises(AssertionError, match=r"Guard failed: more\['y'\]\.stride"):
            module(x, {"y": y.contiguous()})


# Threads


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)
        self.table = torch.arange(4.0)

    def forward(self, x):
        with torch.no_grad():
            y = self.norm(self.first(x).sin()) * self.table
        return torch.cond(y.sum() > 0, lambda y: y.tanh() + 1, lambda y: y.abs() * 2, (y,))


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


def state_of(module):
    """The identity of all that it and its graphs hold."""
    parts = list(module.modules())
    tables = [table for m in parts for table in (vars(m), m._parameters, m._buffers, m._modules)]
    graphs = [m.graph for m in parts if isinstance(m, torch.fx.GraphModule)]
    tables += [node.meta for graph in graphs for node in graph.nodes]
    held = [{key: id(value) for key, value in table.items()} for table in tables]
    return held, [id(graph.owning_module) for graph in graphs]


@pytest.mark.parametrize("entry", ["compile", "fuse"])
def test_a_call_in_the_middle_of_a_save(entry, tmp_path):
    model, x = Layers(), randn(2, 4)
    if entry == "compile":
        fast = build(model, (x,), native=None)
    else:
        fast, info = fxmlir.fuse(export(model, (x,)), strict=True)
        assert info.num_matches
    expected, saver, seen = fast(x), threading.current_thread(), []

    def look_from_another_thread(*_):
        if threading.current_thread() is saver:
            with ThreadPoolExecutor(1) as pool:
                seen.append((state_of(fast), pool.submit(fast, x).result()))

    hook = fast.submod_1.register_forward_hook(look_from_another_thread)
    before = state_of(fast)
    fxmlir.save(fast, tmp_path / "model.pt2")
    assert state_of(fast) == before
    hook.remove()
    during, result = seen[0]
    assert during == before
    assert type(result) is torch.Tensor
    assert_same((result, fxmlir.load(tmp_path / "model.pt2")(x)), (expected, model(x)))


def test_a_call_whose_block_outlasts_a_save(tmp_path):
    model, x = Layers(), randn(2, 4)
    fast, saver, calls = build(model, (x,), native=None), threading.current_thread(), []
    inside, done = threading.Event(), threading.Event()
    fast(x)

    def start_a_call(*_):
        if threading.current_thread() is saver and not calls:
            calls.append(pool.submit(fast, x))
            assert inside.wait(300)

    def stay_inside(*_):
        if threading.current_thread() is not saver:
            inside.set()
            assert done.wait(300)

    fast._guards_fn.register_forward_hook(start_a_call)
    fast.submod_1.register_forward_hook(stay_inside)
    with ThreadPoolExecutor(1) as pool:
        try:
            loaded = saved_and_loaded(fast, tmp_path)
        finally:
            done.set()
    assert_same((calls[0].result(), loaded(x)), (model(x), model(x)))


def test_saves_loads_and_calls_at_once(frequent_switches, tmp_path):
    model, x = Layers(), randn(2, 4)
    fast = build(copy.deepcopy(model), (x,), native=None)
    expected, before = model(x), state_of(fast)
    fast(x)
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(saved_and_loaded, fast, tmp_path) for _ in range(3)]
        while wait(jobs, timeout=0.002).not_done:
            result = fast(x)
            assert type(result) is torch.Tensor and torch.allclose(result, expected, atol=1e-5)
    assert state_of(fast) == before
    assert_same([job.result()(x) for job in jobs], [expected.clone() for _ in jobs])


def test_two_threads_may_check_their_inputs_at_once(saved):
    loaded, x = fxmlir.load(saved), randn(2, 256)

    class Meddler(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch._assert:
                with ThreadPoolExecutor(1) as pool:
                    results.append(pool.submit(loaded, x.T.contiguous().T).result())
            return func(*args, **(kwargs or {}))

    results = []
    with Meddler():
        loaded(x)
    assert results
    torch.testing.assert_close(results[0], torch.nn.LayerNorm(256)(x))


def test_loads_from_a_thread_pool(frequent_switches, saved):
    x = randn(2, 256)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: fxmlir.load(saved)(x), range(12)))
    assert_same(results, [torch.nn.LayerNorm(256)(x) for _ in results])


# Edited kernels


@pytest.mark.parametrize("edited_first", [True, False])
def test_a_kernel_is_known_by_its_text(edited_first, tmp_path):
    x, scale = randn(5), 4321.0 + edited_first
    fxmlir.save(build(lambda x: x.sin() * scale, (x,)), original := tmp_path / "original.pt2")
    (name,) = report_of(fxmlir.load(original)).by_kernel()
    # Under a name that this process has not met, both archives race for it.
    unmet = f"kernel_{int(edited_first):016}".encode()
    paths = {torch.sin: tmp_path / "sin.pt2", torch.cos: tmp_path / "cos.pt2"}
    edited(original, paths[torch.sin], lambda _, old: old.replace(name.encode(), unmet))
    edited(paths[torch.sin], paths[torch.cos], lambda _, old: old.replace(b"fx.sin", b"fx.cos"))
    order = [torch.cos, torch.sin] if edited_first else [torch.sin, torch.cos]
    for function in order:
        loaded = saved_and_loaded(fxmlir.load(paths[function]), tmp_path)
        assert_same(loaded(x), function(x) * scale)
        (reported,) = report_of(loaded).by_kernel()
        assert reported in loaded.code and (reported == name) == (function is torch.sin)


def test_an_edited_archive_does_not_change_what_is_compiled_later(tmp_path):
    x = randn(6, 4)
    other = build(lambda x: x.cos() * 1234.5, (x,))
    fxmlir.save(other, tmp_path / "cos.pt2")
    # The name that the same kernel with `sin` has, found without registering it.
    text = kernels.named(old := report_of(other).calls[0].kernel).text
    with ir_context():
        parsed = ir.Module.parse(text.replace("fx.cos", "fx.sin"))
        new = kernel_name(program.kernels(parsed.operation)[0])
    rename = old.encode(), new.encode()
    edited(tmp_path / "cos.pt2", tmp_path / "edited.pt2", lambda _, data: data.replace(*rename))
    loaded = fxmlir.load(tmp_path / "edited.pt2")
    fast = build(lambda x: x.sin() * 1234.5, (x,))
    assert report_of(fast).calls[0].kernel == new
    assert_same((fast(x), loaded(x)), (x.sin() * 1234.5, x.cos() * 1234.5))


def test_an_invalid_kernel_is_refused(saved, tmp_path):
    edited(saved, tmp_path / "bad.pt2", lambda _, old: old.replace(b"fx.rsqrt", b"fx.pow"))
    with pytest.raises(ValueError, match=r"bad\.pt2 has an invalid kernel"):
        fxmlir.load(tmp_path / "bad.pt2")
