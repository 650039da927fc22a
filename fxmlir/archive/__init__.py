"""`save` and `load`.

An archive is torch.export's, with a `Manifest` for each module. A graph calls kernels by name, and
its manifest has the IR of each, which names no target.

| file | job |
|---|---|
| `saving`, `loading` | each in outline |
| `streams`, `container`, `mapping` | a user's file; that as a zip file; that in memory |
| `tensors`, `programs`, `manifest` | the files of the weights, and of each module |
| `exporting`, `rebuilding` | a module to torch's form, and back |
| `snapshots`, `pickling` | a module with its plan, which spares `load` from `rebuilding` |
| `patches`, `migrations` | mend what torch, or an older fxmlir, wrote |
| `moving`, `retargeting` | take a module to another device |

Torch keeps the state of an export, a save or a load in globals, so all three happen under the lock
of `ir_context`.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir.archive import container, loading, streams
from fxmlir.archive.programs import FORMAT as FORMAT


def save(module: GraphModule | Mapping[str, GraphModule], file: streams.File) -> None:
    """Writes a fused module with its weights, or a dict of them, with what they share once.

    If that fails, what was at a path is still there. A module is only read, so other threads may go
    on calling it.
    """
    from fxmlir.archive import saving  # which imports much that `load` does without

    saving.save(module, file)


def load(
    file: streams.File, device: str | torch.device | int | None = None, warm: bool = False
) -> Any:
    """The module or the dict that `save` wrote. An archive is code: load only one that you trust.

    Each kernel is compiled for this machine, or taken from the cache, at its first call or, with
    `warm`, now. `device` is where it goes. A move between a CPU and a GPU fuses the graph again.
    """
    streams.check(file, "read")
    target = None if device is None else loading.resolve(device)
    with streams.reading(file) as stream:  # once, since a `save` may replace it at any time
        archive = container.Reader(stream, streams.name_of(file))
        loader = loading.Loader(archive, target, may_map=isinstance(file, str | os.PathLike))
        modules = loader.modules(warm=warm)
    return modules[0] if loader.keys is None else dict(zip(loader.keys, modules, strict=True))
