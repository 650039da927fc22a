"""Compiles in one process and serves from another, which has neither the model nor its code."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import fxmlir


def build(folder):
    model = torch.nn.TransformerEncoderLayer(64, 4, activation="gelu", batch_first=True).eval()
    length = torch.export.Dim("length", max=512)
    fast = fxmlir.compile(model, (torch.randn(2, 16, 64),), dynamic_shapes=({1: length},))
    fxmlir.save(fast, folder / "layer.pt2")
    requests = [torch.randn(2, size, 64) for size in (40, 3, 200)]
    torch.save((requests, [model(x).detach() for x in requests]), folder / "check.pt")


def serve(folder):
    fast = fxmlir.load(folder / "layer.pt2", warm=True)
    requests, expected = torch.load(folder / "check.pt")

    @torch.inference_mode()  # each thread has its own mode
    def handle(x):
        return fast(x)

    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(handle, requests)), expected)
    print(f"{len(fast.meta['fxmlir_report'].calls)} kernel calls loaded; matches eager")


if len(sys.argv) > 1:
    serve(Path(sys.argv[1]))
else:
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        subprocess.run([sys.executable, __file__, folder], check=True)
