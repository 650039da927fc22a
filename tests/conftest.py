import faulthandler
import gc
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from stand_in import library

from fxmlir.backends.triton import internals
from fxmlir.diagnosis import limits

COMPILE_LIMIT = 60  # seconds for one GPU kernel, where the usual is under one
# Costly tests and cases, for which the suite has no time. They are left to the sweeps.
COSTLY = re.compile(
    r"""test_schedule\[(nested.and.wide|flat,.strips|.*chunks)-interpret
      | test_a_rows_bits_depend_on_no_other_row\[torch.float32-\d{4,}-simulate
      | test_a_rows_bits_depend_on_no_other_row\[torch.bfloat16-(5|64|4096)-simulate
      | test_a_columns_bits_depend_on_no_other_column\[shape1-simulate
      | test_one_compile_serves_every_size\[(everything,.twice|columns)-simulate
      | test_more_patterns\[clipped_adam_step-(.*simulate|torch.bfloat16)
      | test_verify_checks_each_of_the_more_patterns\[clipped
      | test_scans_fuse_with_both_neighbours\[logcumsumexp-shape1-0-simulate
      | test_backward\[(adaptive(.max)?|max,.large)-simulate
      | test_sample_of_entries\[simulate
      | test_the_command\[flags1
      | test_a_kernels_code_is_freed_with_its_last_module\[(load|fuse)
      | test_an_optimizers_step\[(adamw-False|sgd-True|rmsprop-False)
      | test_matches_eager\[gemma2-torch.bfloat16-True-simulate
      | test_gradients_of_the_whole_zoo\[bert-simulate
      | test_one_compile_serves_every_size\[looped.rows-simulate
      | test_schedule\[nested.and.wide-simulate
      | test_long_sums_of_equal_terms_do_not_drift\[shape[13].*simulate
      | test_attention_is_one_kernel\[(1-1|1-256)-(None|causal|float)-dtype1
      | test_gradients\[(gpt2|vit)
      | test_generate_with_a_static_cache\[(?!llama_eager)
      | test_matches_eager\[gemma2-torch.(float32-True-(cpu|simulate)|bfloat16-False-simulate)
      | test_with_its_products\[qwen3_next-fused
      | test_is_one_kernel_at_every_benchmark_size\[.*-128\]
      | test_a_rows_bits_depend_on_no_other_row\[torch.bfloat16-40000-simulate
      | test_sample\[check_dynamic-8-simulate
      | test_a_llama_block\[False
      | test_a_small_part_of_a_dynamic_size_can_be_long\[tail-simulate
      | test_bilinear_upsampling\[torch.channels_last-simulate
      | test_equals_eager\[more_than_64_inputs_and_outputs-simulate
      | test_verify_and_dumps\[options1
      | test_the_command\[flags0
      | test_(what_eager_rejects|channels_last_results_have|static_float32_and_what_is_left)
      | test_(two_ranks_fuse_on_both_sides|check_runs_each_kind_of_step_in_the_simulator)
      | test_(a_second_process_loads_a_compiled|bench_keeps_each_result|bench_skips_a_model)
      | test_(two_processes_share_a_folder|ten_thousand_calls|kernels_share_a_preloaded)
      | test_(decoding_splits_a_growing_cache|a_budget_ends_the_step|few_long_dynamic_rows_fill)
      | test_(kernels_run_on_a_small_stack|asking_for_gpu_tests|a_kernel_of_many_tensors_is)
      | test_example\[save_and_load
      | test_scans_fuse_with_both_neighbours\[logcumsumexp-shape0-1-simulate
      | test_dynamic_sizes_may_be_zero\[simulate
      | test_a_small_part_of_a_dynamic_size_can_be_long\[few-simulate
      | test_schedule\[columns(,.split-simulate|-interpret)
      | test_forward\[max,.large-simulate
      | test_a_training_step_of_bert
      | (?!test_the_graph_a_pass_and_a_kernel|test_a_long_listing)\w+\[firefox
    """,
    re.VERBOSE,
)

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers share the cores, and OpenMP threads that spin would starve each other.
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """A `-m` of one's own replaces the default, and must not bring in what it does not name."""
    asked = config.option.markexpr
    terms = [f"not {marker}" for marker in ("sweep", "hub") if marker not in asked]
    config.option.markexpr = " and ".join([f"({asked})"] * bool(asked) + terms)


def pytest_unconfigure():
    gc.unfreeze()


def pytest_itemcollected(item):
    if COSTLY.match(item.name):
        item.add_marker(pytest.mark.sweep)


@pytest.fixture(autouse=True, scope="session")
def cache_of_the_session(tmp_path_factory):
    """Not the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXMLIR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FXMLIR_CACHE_MB", raising=False)
        yield


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """A full collection would take a second, most of it for the objects of imported modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_folder(cache_of_the_session):
    """Each test starts with an empty one, since another may have patched the compiler."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXMLIR_CACHE_DIR", folder)
        yield Path(folder)


@pytest.fixture(autouse=True)
def same_draws():
    """Weights would otherwise depend on which tests the worker ran before."""
    torch.default_generator.manual_seed(0)


@pytest.fixture
def inference():
    """No gradients, and nothing left of an earlier test's `torch.compile`."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def no_cuda_faults(request):
    """Under the stand-in for a GPU: a call that CUDA would refuse, or a use of freed memory."""
    library.faults.clear()
    yield
    library.take_log()
    assert not library.faults or request.node.get_closest_marker("expects_fault")


@pytest.fixture(autouse=True, scope="session")
def limit_compiles(pytestconfig):
    """No signal interrupts LLVM, so a compile that hangs ends its process, with a traceback."""
    compile_for = internals.compile_for
    with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        terminal = os.dup(sys.__stderr__.fileno())

    def limited(*args, **kwargs):
        faulthandler.dump_traceback_later(COMPILE_LIMIT, exit=True, file=terminal)
        try:
            return compile_for(*args, **kwargs)
        finally:
            faulthandler.cancel_dump_traceback_later()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(internals, "compile_for", limited)
        yield


@pytest.fixture
def made_up_machine(monkeypatch):
    """For `profile`: 100 GB/s for up to 4 MiB and 10 beyond, and 50 G operations a second.

    In bfloat16 it does twice as many.
    """

    def bandwidth(device, size, threads):
        return limits.Bandwidth(*[100e9 if size <= 4 << 20 else 10e9] * 2)

    def operations_per_second(device, dtype):
        return 100e9 if dtype is torch.bfloat16 else 50e9

    monkeypatch.setattr(limits, "_bandwidth", bandwidth)
    monkeypatch.setattr(limits, "operations_per_second", operations_per_second)
