"""`schedule`: the pipeline that takes each kernel to kernel form, and decides how it runs.

Each of its passes has a file of the same name, and `passes/manager.py` lists them in order.
`lower_to_loops` reads the kernel's primitives. The others, in `loop/`, read and rewrite nests, and
know nothing but the IR and the target that the module's attributes name:

1. `unroll_short_axes`, `merge_axes` and `split_concatenations` simplify each nest's axes.
2. `merge_into_tables` joins nests that are alike, and `split_reductions` cuts long ones apart.
   `online_softmax` saves a loop over the rows that are still long.
3. For a CPU, `join_short_rows`, `unroll_and_jam`, `stream_tensors`, `cache_values` and
   `choose_vectors` decide how a nest runs. For a GPU, `choose_tiles` does. A nest with its vectors
   or its tile is final.
4. `cascade_sums` and `reuse_inputs` note what follows from those choices.
"""
