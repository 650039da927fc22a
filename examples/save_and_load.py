"""Compiles in one process and serves from another, which has neither the model nor its code."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import fxmlir


def build(folder):
    model = torch.nn.TransformerEncoderLayer(64, 4, activation="gelu", batch_first=True).eval()
    length = torch.export.Dim("length", max=512)
    fast = fxmlir.compile(model, (torch.randn(2, 16, 64),), dynamic_shapes=({1: length},))
    fxmlir.save(fast, folder / "layer.pt2")
    x = torch.randn(2, 40, 64)
    torch.save((x, model(x)), folder / "check.pt")


def serve(folder):
    fast = fxmlir.load(folder / "layer.pt2")
    x, expected = torch.load(folder / "check.pt")
    torch.testing.assert_close(fast(x), expected)
    print(f"{len(fast.meta['fxmlir_report'].calls)} kernel calls loaded; matches eager")


if len(sys.argv) > 1:
    serve(Path(sys.argv[1]))
else:
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        subprocess.run([sys.executable, __file__, folder], check=True)
