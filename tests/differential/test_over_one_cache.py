"""The hard cases and the random programs, twice, with all that they compile in one cache.

A key that missed something would give a kernel the code of another option, target or machine.
"""

import itertools

import processes
import pytest

SOURCE = """
    import json, sys, torch
    from compiling import compiles, forget_code
    from differential import test_hard_cases, test_random_programs as random
    from hard_cases import CASES
    from harness import build, check

    target, threads = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(threads)
    names = [name for name in CASES if not name.startswith("hyperbolics")]
    with compiles() as found:
        for name in names:
            torch.manual_seed(0)
            function, inputs = CASES[name]()
            build(function, inputs, target, native=None, numerics="fast")
            for options in ({}, {"products": "fused"}):
                forget_code()
                check(function, *inputs, target=target, native=test_hard_cases.NATIVE, **options)
        assert random.fuzz(random.check_static, target, 60, seed=1) > 30
        assert random.fuzz(random.check_dynamic, target, 10, seed=2) > 5
    print(json.dumps(len(found)))
"""


@pytest.mark.sweep
def test_twice_over_one_cache():
    """More than 8 threads make another `Target`."""
    settings = [*itertools.product(["cpu"], (1, 2, 9)), ("simulate", 1)]
    first, second = ([processes.run(SOURCE, *each) for each in settings] for _ in range(2))
    print(f"compiles for {settings}: {first}, and then {second}")
    assert first[0] and first[2] and first[3]
    assert not any(second)
