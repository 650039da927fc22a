"""`fxmlir-opt`, the FileCheck files, and the dumps that it reads."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import fxmlir
from fxmlir.tools import cli, opt

SCRIPTS = {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("filecheck/*.mlir")), ids=lambda p: p.stem
)
def test_filecheck(path):
    command = path.read_text().splitlines()[0].removeprefix("// RUN: ")
    command = command.replace("%s", '"$1"').replace("FileCheck", "filecheck")
    shell = ["bash", "-o", "pipefail", "-c", command, "run", path]
    done = subprocess.run(
        shell, env=os.environ | SCRIPTS, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


def block(x, w, cache):
    hidden = torch.nn.functional.layer_norm(x @ w + x, (8,)).bfloat16()
    cache[:2].add_(hidden[:1])
    return torch.cat([hidden, hidden.flip(0) * 0.1], 1).softmax(0), hidden.sum(), x.mean(1).sign()


def dump(folder, **options):
    inputs = torch.randn(4, 8), torch.randn(8, 8), torch.zeros(5, 8)
    fxmlir.compile(
        block, inputs, dynamic_shapes=({0: Dim.DYNAMIC}, None, None), strict=True, **options
    )
    return sorted(folder.glob("graph-000/[0-9]*.mlir"))


def test_each_dump_is_its_pass_run_on_the_one_before(tmp_path):
    dumps = dump(tmp_path, dump_dir=tmp_path)
    names = [path.stem[3:] for path in dumps]
    assert names == ["import", "effects", "decompose", "canonicalize", "cse", "fuse", "schedule"]
    for before, after, name in zip(dumps, dumps[1:], names[1:], strict=False):
        opt.main([str(before), f"--{name}", "--mlir-print-debuginfo", "-o", str(tmp_path / "out")])
        assert (tmp_path / "out").read_text() == after.read_text(), name
    assert "%layer_norm = " in dumps[0].read_text()


def test_dumps_go_to_a_new_folder_each_time(tmp_path, monkeypatch):
    monkeypatch.setenv("FXMLIR_DUMP_DIR", str(tmp_path))
    dump(tmp_path), dump(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph-000", "graph-001"]
    assert "llvm.load" in next(tmp_path.glob("*/kernel_*.vector.mlir")).read_text()


def function(body):
    return f"func.func @f(%x: tensor<4x3xf32>, %h: tensor<4xf16>) {{\n  %y = {body}\n  return\n}}\n"


X = "(tensor<4x3xf32>)"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            f'"fx.exp"(%x) : {X} -> tensor<4x5xf32>',
            "'fx.exp' op cannot make float32[4, 5] of float32[4, 3]",
        ),
        (
            '"fx.exp"(%h) : (tensor<4xf16>) -> tensor<4xf16>',
            "'fx.exp' op is not defined on float16",
        ),
        (
            f'"fx.broadcast"(%x) : {X} -> tensor<4x5xf32>',
            "cannot broadcast float32[4, 3] to float32[4, 5]",
        ),
        (f'"fx.reshape"(%x) : {X} -> tensor<13xf32>', "cannot make float32[13] of float32[4, 3]"),
        (f'"fx.permute"(%x) {{dims = [0, 0]}} : {X} -> tensor<4x4xf32>', "cannot permute"),
        (
            f'"fx.slice"(%x) {{dim = 1, start = 2, step = 1}} : {X} -> tensor<4x2xf32>',
            "reaches element 3",
        ),
        (f'"fx.reduce"(%x) {{dims = [1]}} : {X} -> tensor<4x1xf32>', "needs the attribute 'kind'"),
        (
            f'"fx.reduce"(%x) {{dims = [2], kind = "sum"}} : {X} -> tensor<4x1xf32>',
            "has no dimension 2",
        ),
        (f'"fx.cast"(%x) : {X} -> tensor<?x3xf32>', "needs an entry in `sizes`"),
        (f'"fx.nonsense"(%x) : {X} -> f32', "unregistered operation 'fx.nonsense'"),
        ('"fx.exp"(%x', "expected ')'"),
    ],
)
def test_bad_ir_is_reported_at_its_line(body, message, tmp_path):
    path = tmp_path / "bad.mlir"
    path.write_text(function(body))
    with pytest.raises(SystemExit) as stop:
        opt.main([str(path)])
    assert str(stop.value).startswith(f"{path}:2:")
    assert message in str(stop.value)


def test_missing_file():
    with pytest.raises(SystemExit, match=r"^nowhere\.mlir: error: No such file"):
        opt.main(["nowhere.mlir"])


def test_windows_text_reads_the_same(tmp_path, capfd):
    source = Path(__file__).parent / "filecheck/fuse.mlir"
    saved = tmp_path / "saved.mlir"
    saved.write_text(source.read_text(), encoding="utf-8-sig", newline="\r\n")
    printed = [
        (opt.main([str(p), "--split-input-file", "--effects"]), capfd.readouterr().out)
        for p in (source, saved)
    ]
    assert printed[0] == printed[1]
    assert "fx.after" in printed[0][1]


def test_demo(capsys):
    cli.main(["demo"])
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("kernel_", "matches eager", "compile time", "speed-up"))
