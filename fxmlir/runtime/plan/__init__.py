"""Running a plan.

| file | job |
|---|---|
| `origins` | joins each op of a graph's IR to its FX node |
| `planning` | runs the `plan` passes, and turns their result into a table of steps |
| `steps` | the table, and the steps that call Python |
| `runs` | the step that makes a native call |
| `assembly`, `binding` | the executor's program for such a call, and its values at given sizes |
| `tracking` | what such a call owes autograd |
| `replay`, `synchronising` | CUDA graphs |
| `warming` | compiles ahead of the first call |
"""
