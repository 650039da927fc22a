"""How a loaded archive starts: what it imports, maps and compiles."""

import copy
import gc
import re
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import processes
import pytest
import torch
from archives import released
from compiling import compiles, forget_code, nothing_compiled
from harness import CUDA, assert_same, build, compare, natively
from torch.export import Dim

import fxmlir
from fxmlir import cache, machine, targets, torch_internals
from fxmlir.runtime.kernel.variants import Variants

randn = torch.randn
SIZES = ({0: Dim("batch", max=16), 1: Dim("length", max=300)},)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(4000, 64)
        self.mix = torch.nn.Linear(64, 192)
        self.norm = torch.nn.LayerNorm(64)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        q, k, v = self.mix(x := self.table(ids))[:, None].chunk(3, -1)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v)[:, 0]
        return self.norm(x + mixed).sort(-1).values


def ids(*shape):
    return torch.randint(4000, shape)


@pytest.fixture(scope="module")
def model():
    return Encoder().requires_grad_(False)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.pt2"
    fast = build(model, (ids(3, 9),), native=["sort"], freeze=True, dynamic_shapes=SIZES)
    fxmlir.save(fast, path)
    return path


@pytest.fixture
def path(saved, tmp_path):
    forget_code()
    return Path(shutil.copy(saved, tmp_path))


@pytest.fixture
def reads():
    """Of a graph by torch."""
    with mock.patch.object(
        torch_internals, "deserialize", wraps=torch_internals.deserialize
    ) as spy:
        yield spy


def agrees(loaded, model, *shape):
    x = ids(*shape)
    with natively():
        assert_same(loaded(x), model(x), atol=1e-4, rtol=1e-4)


def test_a_new_process_imports_no_dynamo_and_with_a_cache_no_compiler(path, model):
    source = """
        import json, sys, torch, fxmlir
        loaded = fxmlir.load(sys.argv[1], device="cpu").eval()
        x, expected = torch.load(sys.argv[2])
        assert (loaded(x) - expected).abs().max() < 1e-4
        assert "kernel_" in loaded.code and loaded.state_dict()["calls"] > 0
        try:
            loaded(x.int())
        except RuntimeError as error:
            assert "was compiled for int64[s" in str(error)
        heavy = "sympy", "torch._dynamo", "pydantic", "fxmlir.passes", "fxmlir.backends.llvm.entry"
        print(json.dumps([name for name in heavy if name in sys.modules]))
    """
    torch.save((x := ids(2, 40), model(x)), data := path.with_name("data.pt"))
    assert processes.run(source, path, data) == ["fxmlir.passes", "fxmlir.backends.llvm.entry"]
    assert processes.run(source, path, data) == []


def test_torch_reads_the_graph_only_for_what_needs_its_fake_tensors(path, model, reads):
    loaded = fxmlir.load(path)
    agrees(loaded, model, 2, 5)
    assert not reads.called
    (x,) = loaded.graph.find_nodes(op="placeholder")
    assert isinstance(x.meta["val"].shape[1], torch.SymInt)
    assert all(type(node.meta) is dict for node in loaded.graph.nodes)
    assert len(loaded.range_constraints) == 2 and reads.call_count == 1
    loaded.recompile()
    agrees(loaded, model, 2, 5)


def exported_with_a_look_inside(loaded):
    class Looking(torch.nn.Module):
        def forward(self, x):
            assert loaded.graph.output_node().all_input_nodes[0].meta["val"].dim() == 3
            return x + 1

    assert len(torch.export.export(Looking(), (ids(2, 5),)).graph.nodes) == 3
    return torch.export.export(loaded, (ids(2, 5),)).module()


@pytest.mark.parametrize(
    "use",
    [
        copy.deepcopy,
        exported_with_a_look_inside,
        lambda loaded: fxmlir.compile(loaded, (ids(2, 5),), strict=True),
        lambda loaded: fxmlir.fuse(loaded, strict=True)[0],
        lambda loaded: torch.compile(loaded, backend="eager", fullgraph=True),
    ],
    ids=["copy", "export", "compile", "fuse", "dynamo"],
)
def test_a_module_that_was_just_loaded_is_like_any_other(use, path, model, inference):
    x = ids(2, 5)
    assert_same(use(fxmlir.load(path))(x), model(x), atol=1e-4, rtol=1e-4)


def test_the_original_ops_need_no_fake_tensors(tmp_path, reads):
    def f(x):
        return x.squeeze().sin() * x.shape[0]

    fxmlir.save(build(f, (randn(3, 4),), dynamic_shapes=({0: Dim("n")},)), tmp_path / "f.pt2")
    reads.reset_mock()
    compare(fxmlir.load(tmp_path / "f.pt2"), f, (randn(1, 4),))
    assert not reads.called


def test_another_build_plans_it_once(path, model, reads, monkeypatch):
    monkeypatch.setattr(cache, "build", lambda: ("another",))
    for _ in range(2):
        agrees(fxmlir.load(path), model, 2, 5)
        assert reads.call_count == 1


def test_an_old_archive_is_planned_once_and_can_be_edited(reads):
    path = Path(__file__).parents[1] / "archives/released-squeezed-format-1.pt2"
    loaded = [fxmlir.load(path) for _ in range(2)][1]
    assert reads.call_count == 1
    for module in (loaded, copy.deepcopy(loaded)):
        compare(module, released.Squeezed(), (randn(2, 6),))
        with pytest.raises(RuntimeError, match="format 1"):
            module(randn(1, 6))


def test_another_machine_keeps_the_plan_if_its_kernels_work_in_place(tmp_path, reads, monkeypatch):
    def f(x):
        return ((x @ x).sin() @ x).cos() @ x

    x = randn(8, 8)
    fxmlir.save(build(f, (x,), native=["matmul"]), path := tmp_path / "model.pt2")
    monkeypatch.setattr(machine, "threads", lambda: 3)
    reads.reset_mock()
    for count in (0, 1):
        with natively():
            compare(fxmlir.load(path), f, (x,))
        assert reads.call_count == count
        monkeypatch.setattr(Variants, "can_overwrite", lambda *_: False)


# Mapping


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "".join(line.split(maxsplit=5)[5:])


def large_weights(loaded):
    found = [x for x in loaded.state_dict().values() if x.numel() > 1000]
    assert any(x.dim() == 3 for x in found)  # packed
    return found


def test_loads_map_one_file(path, model, cache_folder):
    first, second = fxmlir.load(path), fxmlir.load(path)
    (shared,) = set(map(file_behind, large_weights(first) + large_weights(second)))
    assert shared.startswith(str(cache_folder))
    first.table.weight.zero_()
    agrees(second, model, 2, 5)
    agrees(fxmlir.load(path), model, 2, 5)
    path.chmod(0o444)
    assert set(map(file_behind, large_weights(fxmlir.load(path)))) == {str(path)}
    del first, second
    gc.collect()
    assert shared not in Path("/proc/self/maps").read_text()


@pytest.mark.sweep
def test_processes_share_its_pages(path):
    source = """
        import json, sys, torch, fxmlir
        loaded = fxmlir.load(sys.argv[1])
        loaded(torch.arange(4000).view(16, 250))
        print(flush=True), sys.stdin.readline()
        print(0)
    """
    workers = [processes.start(source, path) for _ in range(2)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        maps = Path(f"/proc/{worker.pid}/smaps").read_text()
        resident, share = re.search(r"/compiled/.*?Rss: *(\d+).*?Pss: *(\d+)", maps, re.S).groups()
        assert int(resident) > 1000 and int(share) < 0.6 * int(resident)
    assert list(map(processes.answer, workers)) == [0, 0]


@pytest.mark.parametrize("megabytes", ["100", "1", "0"])
def test_the_file_and_the_cache_may_go_under_a_loaded_module(megabytes, path, model, monkeypatch):
    monkeypatch.setenv("FXMLIR_CACHE_MB", megabytes)
    loaded = fxmlir.load(path)
    path.write_bytes(b"as cp does")
    shutil.rmtree(cache.root() / "compiled", ignore_errors=True)
    agrees(loaded, model, 2, 5)
    with path.open("wb") as stream:
        fxmlir.save(loaded, stream)
    agrees(fxmlir.load(path), model, 2, 5)


def test_damage_to_the_file_is_refused_and_to_its_copy_is_mended(path, model):
    def damage(file):
        data = bytearray(file.read_bytes())
        data[len(data) // 3] ^= 1
        file.unlink()
        file.write_bytes(data)

    shared = Path(file_behind(fxmlir.load(path).table.weight))
    damage(shared)
    assert torch.equal(fxmlir.load(path).table.weight, model.table.weight)
    assert shared.read_bytes() == path.read_bytes()
    damage(path)
    with pytest.raises(ValueError, match="fails its checksum"):
        fxmlir.load(path)


def test_an_archive_that_was_zipped_again_is_read(path, model):
    packed = path.with_name("packed.pt2")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    agrees(fxmlir.load(packed), model, 2, 5)


def test_torch_reads_it_as_its_own(path, model):
    fxmlir.load(path)  # which registers its kernels
    assert torch.equal(torch.export.load(path).state_dict["table.weight"], model.table.weight)


# Warming


@pytest.mark.parametrize("count", [20, pytest.param(500, marks=pytest.mark.sweep)])
def test_after_warm_no_size_compiles(count, path, model, reads):
    loaded = fxmlir.load(path, warm=True)
    sizes = [(b, n) for b in (1, 2, 16) for n in (1, 2, 3, 5, 300)]
    sizes += [(1 + int(16**x), int(300**y)) for x, y in (torch.rand(count, 2) * 0.99).tolist()]
    with nothing_compiled():
        for size in sizes:
            agrees(loaded, model, *size)
    assert not reads.called
    forget_code()
    with nothing_compiled():
        fxmlir.load(path, warm=True)


@pytest.mark.parametrize("target", ["cpu", pytest.param("simulate", marks=pytest.mark.sweep), CUDA])
def test_warm_covers_long_rows_and_a_gpus_multiples_of_16(target, tmp_path):
    def f(x):
        return (x * 0.75).softmax(-1)

    fast = build(f, (randn(2, 9),), target, dynamic_shapes=({1: Dim("n", max=1 << 20)},))
    fxmlir.save(fast, tmp_path / "model.pt2")
    forget_code()
    loaded = fxmlir.load(tmp_path / "model.pt2", warm=True)
    with nothing_compiled():
        for length in (1, 32, 33, *[1 << 20] * (target != "simulate")):
            compare(loaded, f, (randn(2, length),), target)


def test_a_compile_for_a_new_size_holds_up_no_other_call(path, model):
    loaded = fxmlir.load(path)
    agrees(loaded, model, 3, 90)
    is_compiling, may_finish = threading.Event(), threading.Event()

    def slowly(*args, emit=targets._back_end(machine.CPU)):  # noqa: B008
        is_compiling.set()
        assert may_finish.wait(60)
        return emit(*args)

    with (
        mock.patch.object(targets, "_back_end", lambda _: slowly),
        compiles() as found,
        ThreadPoolExecutor(1) as pool,
    ):
        small = pool.submit(loaded, x := ids(1, 1))
        try:
            assert is_compiling.wait(60)
            agrees(loaded, model, 3, 90)
            agrees(loaded, model, 4, 91)
            agrees(fxmlir.load(path), model, 3, 90)
            assert not small.done()
        finally:
            may_finish.set()
    assert "llvm" in found
    assert_same(small.result(), model(x), atol=1e-4, rtol=1e-4)
