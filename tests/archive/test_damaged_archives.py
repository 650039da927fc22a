"""An archive with one flipped bit gives the right model, or a ValueError that names the file."""

import random
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from archives.writing_blocks import WritingBlocks
from harness import assert_same, build

import fxmlir

X = torch.linspace(-1, 2, 6).reshape(2, 3)
# Where the MS-DOS attributes lie in an entry of the zip directory, and the length up to its name.
ATTRIBUTES, ENTRY = 38, 46


@pytest.fixture(scope="module", params=["new", "format 1"])
def archive(request, tmp_path_factory):
    """A file's bytes, and what its first call gives."""
    if request.param == "format 1":
        path = Path(__file__).parents[1] / "archives/writing-blocks-format-1.pt2"
        return path.read_bytes(), WritingBlocks()(X)
    model, path = torch.nn.PReLU(3), tmp_path_factory.mktemp("whole") / "model.pt2"
    torch.nn.init.normal_(model.weight, generator=torch.Generator().manual_seed(0))
    fxmlir.save(build(model, (-X.abs(),)), path)
    return path.read_bytes(), model(X)


def outcomes(archive, bits, folder):
    (data, expected), path, found = archive, folder / "flipped.pt2", Counter()
    for bit in bits:
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            loaded = fxmlir.load(path)
        except ValueError as error:
            assert "flipped.pt2" in str(error), bit
            found["refused"] += 1
        else:
            assert_same(loaded(X), expected)
            found["right"] += 1
    return found


def entry_of_a_weight(data, folder):
    (path := folder / "whole.pt2").write_bytes(data)
    with zipfile.ZipFile(path) as file:
        name = next(name for name in file.namelist() if name.endswith("/weight_0"))
    return data.rindex(name.encode()) - ENTRY


def test_a_weight_that_is_marked_as_a_folder(archive, tmp_path):
    data = bytearray(archive[0])
    data[entry_of_a_weight(archive[0], tmp_path) + ATTRIBUTES] ^= 0x10
    (path := tmp_path / "flipped.pt2").write_bytes(data)
    with pytest.raises(ValueError, match="weight_0 is marked as a folder"):
        fxmlir.load(path)


def test_sample(archive, tmp_path):
    """Most in the headers, since a checksum covers all else."""
    rng, size = random.Random(0), 8 * len(archive[0])
    entry = 8 * entry_of_a_weight(archive[0], tmp_path)
    bits = [*range(entry, entry + 8 * ENTRY, 13), *rng.sample(range(entry, size), 20)]
    found = outcomes(archive, [*bits, *rng.sample(range(size), 40)], tmp_path)
    assert min(found["right"], found["refused"]) >= 5


@pytest.mark.sweep
@pytest.mark.parametrize("place", range(8))
def test_every_bit(place, archive, tmp_path):
    bits = range(place, 8 * len(archive[0]), 8)
    found = outcomes(archive, bits, tmp_path)
    print(f"bit {place}: {found['right']} right, {found['refused']} refused")
    assert found["right"] and found["refused"] > len(bits) / 2
