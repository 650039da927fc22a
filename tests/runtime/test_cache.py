"""The cache of compiled kernels."""

import importlib.metadata
import os
import resource
import shutil
import sys
from pathlib import Path

import processes
import pytest
import torch
from compiling import compiles, forget_code, nothing_compiled
from harness import assert_same, build, check, compare, on_every_target
from torch.export import Dim

import fxmlir
from fxmlir import cache, machine
from fxmlir.backends.llvm import host, jit
from fxmlir.dialects.core.errors import Unsupported

X = torch.linspace(-2, 2, 24 * 33).view(24, 33)


def f(x):
    return (x.tan() * 1.25).softmax(-1)


def anew(target="cpu", **options):
    """Compiles and checks `f` as a new process would. Returns what that compiled."""
    forget_code()
    with compiles() as found:
        check(f, X, target=target, **options)
    return found


def entries(folder):
    return sorted((folder / "compiled").iterdir())


@on_every_target
def test_a_kernel_is_compiled_once(target):
    assert anew(target)
    assert not anew(target)


def test_a_kernel_from_the_cache_is_dumped_alike(tmp_path):
    listings = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        anew(dump_dir=folder)
        listings.append([path.read_text() for path in folder.rglob("*.ll")])
    assert listings[0] and listings[0] == listings[1]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (machine, "vector_bits", lambda: 128),
        (machine, "threads", lambda: 3),
        (machine, "cache_bytes", lambda: 1 << 17),
        (host, "_model_and_features", lambda: ("another",)),
        (cache, "build", lambda: ("another",)),
    ],
)
def test_whatever_decides_the_code_is_in_the_key(owner, name, value, monkeypatch):
    anew()
    monkeypatch.setattr(owner, name, value)
    assert "llvm" in anew()


def test_options_and_triton_are_in_the_key(monkeypatch):
    anew()
    assert "llvm" in anew(numerics="fast")
    anew("simulate")
    assert "triton" in anew("simulate", arch="sm_80")
    monkeypatch.setattr("triton.__version__", "0.1")
    assert "triton" in anew("simulate")
    assert torch.__version__ in cache.build()
    assert importlib.metadata.version("torch-mlir") in repr(cache.build())


def test_a_schedule_for_other_sizes_is_found_from_any_size_that_it_suits():
    def g(x):
        return (x.T * 1.5).sin().contiguous()

    for rows, is_cached in ((40, False), (70, True)):
        forget_code()
        fast = build(g, (X.new_ones(33, 5),), dynamic_shapes=({1: Dim.DYNAMIC},))
        with compiles() as found:
            compare(fast, g, (torch.randn(33, rows),))
        assert bool(found) != is_cached


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "swapped", "folder"])
def test_a_damaged_entry_costs_only_time(damage, cache_folder):
    anew()
    (path,) = (path for path in entries(cache_folder) if b"CpuProgram" in path.read_bytes())
    data = bytearray(path.read_bytes())
    if damage == "swapped":
        check(lambda x: x.cos(), X)
        (other,) = (p for p in entries(cache_folder) if b"math.cos" in p.read_bytes())
        data = other.read_bytes()
    elif damage == "flipped":
        data[data.index(b"\x7fELF") + 80] ^= 4
    path.write_bytes({"empty": b"", "truncated": data[:-9]}.get(damage, data))
    if damage == "folder":
        path.unlink()
        path.mkdir()
    assert "llvm" in anew()
    assert bool(anew()) == (damage == "folder")


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setenv("FXMLIR_CACHE_DIR", str(tmp_path / "file"))
    assert anew() and anew()
    monkeypatch.setenv("FXMLIR_CACHE_DIR", str(tmp_path / "full"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, before[1]))
    try:
        assert anew()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not entries(tmp_path / "full")


def test_only_its_owner_may_write_to_it(cache_folder, monkeypatch):
    before = os.umask(0)
    try:
        anew()
    finally:
        os.umask(before)
    paths = [cache_folder / "compiled", *entries(cache_folder)]
    assert not any(path.stat().st_mode & 0o022 for path in paths)
    for path in paths[1:]:
        path.chmod(0o666)
    assert anew() and not anew()
    paths[0].chmod(0o777)
    assert anew()
    paths[0].chmod(0o755)
    if os.geteuid() == 0:
        os.chown(paths[0], 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert anew()


def test_the_least_recently_used_make_room(cache_folder, monkeypatch):
    monkeypatch.setenv("FXMLIR_CACHE_MB", "1")
    cache.put("kept", b"k")
    (foreign := cache_folder / "compiled" / "notes.txt").write_text("mine")
    for number in range(30):
        for path in entries(cache_folder):  # a clock may be too coarse to tell them apart
            os.utime(path, (earlier := path.stat().st_mtime - 10, earlier))
        assert cache.get("kept") == b"k"
        cache.put(number, bytes(100_000))
        assert sum(path.stat().st_size for path in entries(cache_folder)) <= 1 << 20
    assert cache.get(29) and not cache.get(0) and foreign.exists()
    cache.put("too large", bytes(1 << 20))
    assert cache.get(29) and not cache.get("too large")


def test_a_limit_of_0_switches_it_off(cache_folder, monkeypatch):
    monkeypatch.setenv("FXMLIR_CACHE_MB", "0")
    assert anew() and anew() and not list(cache_folder.iterdir())
    monkeypatch.setenv("FXMLIR_CACHE_MB", "1G")
    with pytest.raises(Exception, match="FXMLIR_CACHE_MB='1G' is not a whole number"):
        anew()


def test_code_that_only_the_jit_can_load_is_compiled_each_time(monkeypatch):
    def refuse(*_):
        raise Unsupported("it is not for x86-64")

    monkeypatch.setattr(jit, "LoadedObject", refuse)
    assert anew() and anew()


def test_an_edit_to_the_source_misses(tmp_path):
    """Also, a process whose source is edited under it keeps nothing."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(fxmlir.__file__).parent, tmp_path / "fxmlir", ignore=ignored)
    source = """
        import importlib, json, sys
        sys.path.insert(0, sys.argv[1])
        from fxmlir import cache
        cache.put("key", 1)
        found = [cache.get("key")]
        with open(sys.argv[1] + "/fxmlir/passes/schedule/kinds.py", "a") as stream:
            stream.write("# edited")
        cache.put("other", 2)
        found += [cache.get("other"), importlib.reload(cache).get("key")]
        print(json.dumps(found))
    """
    assert processes.run(source, tmp_path) == [1, None, None]


LLAMA = """
    import json, torch
    from compiling import compiles
    from harness import natively
    from fxmlir.runtime.kernel import kernels
    from fxmlir.tools.bench import zoo

    torch.manual_seed(0)
    model, inputs = zoo.lm("llama", {**zoo.GQA, "num_hidden_layers": 1})()
    fast = torch.compile(model, backend="fxmlir", options={"freeze": True, "strict": True})
    with torch.no_grad(), compiles() as found:
        fast(*inputs)
        with natively():
            torch.testing.assert_close(fast(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    print(json.dumps([found.count("llvm"), len(found), len(kernels._kernels)]))
"""


@pytest.mark.sweep
def test_a_second_process_compiles_no_kernel_of_a_frozen_llama():
    compiled, _, count = processes.run(LLAMA, PYTHONHASHSEED="1")
    assert compiled > count >= 5
    assert processes.run(LLAMA, PYTHONHASHSEED="2") == [0, 0, count]


def test_torch_compile_uses_it(inference):
    for is_cached in (False, True):
        torch.compiler.reset()
        forget_code()
        with compiles() as found:
            assert_same(torch.compile(f, backend="fxmlir", options={"strict": True})(X), f(X))
        assert bool(found) != is_cached


@pytest.mark.sweep
def test_processes_fill_and_evict_one_cache_at_once():
    source = """
        import json, sys, torch
        from compiling import forget_code
        from harness import check
        from fxmlir import cache

        print(flush=True), sys.stdin.readline()
        for number in [*range(8)] * 3:
            forget_code()
            check(lambda x: (x * number).softmax(-1), torch.randn(3, 50))
            cache.put(number, bytes(300_000))
        print(json.dumps("done"))
    """
    workers = [processes.start(source, FXMLIR_CACHE_MB="1") for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert list(map(processes.answer, workers)) == ["done"] * 3
    check(f, X)
    forget_code()
    with nothing_compiled():
        check(f, X)
