"""Runs PTX on the CPU, with numpy: each instruction acts on the threads of many blocks at once.

| module | job |
|---|---|
| `syntax` | reads PTX into one list of instructions |
| `machine` | decides which threads run which instruction next |
| `threads`, `memory` | their registers, and the memory that checks each access |
| `races` | finds accesses to global memory that no barrier orders |
| `arithmetic`, `conversions`, `transfers` | what each instruction does |
| `matrices`, `copies` | likewise, for tensor cores and for asynchronous copies |
| `formats` | PTX's types, and exact rounding |
| `libcuda` | the calls of the CUDA driver that lead here |

It knows nothing of Triton or of the rest of fxmlir. docs/gpu.md says what it cannot show.
"""
