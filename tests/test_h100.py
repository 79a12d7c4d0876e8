"""What XLA's CUDA back end makes of full-size programs for H100s. It needs JAX's CUDA plugin, and no GPU."""

import json
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCHMARK = Path(__file__).parent.parent / "benchmarks" / "h100.py"

pytestmark = pytest.mark.skipif(
    not find_spec("jax_cuda13_plugin"), reason="XLA's H100 compiler is missing: pip install 'jax[cuda13]'"
)


@cache
def figures(case):
    """From a process of its own, since the compiler's flags are read when JAX starts."""
    done = subprocess.run([sys.executable, BENCHMARK, "--json", case], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return SimpleNamespace(**json.loads(done.stdout))


DECODING = ["decode", "decode-8", "decode-235b", "decode-f32", "decode-dense"]


@pytest.mark.parametrize("case", DECODING)
def test_decoding_never_waits_for_the_host_and_leaves_the_cache_in_place(case):
    found = figures(case)
    assert found.waits == 0
    assert found.temporary < 0.05 * found.state
    assert found.received < 0.2 * found.state


@pytest.mark.parametrize(("case", "weights"), [("decode-8", 16 * 768 * 2048), ("decode-dense", 4096 * 4096)])
def test_decoding_has_no_room_for_a_copy_of_a_layers_wide_weights(case, weights):
    assert figures(case).temporary < 2 * weights


@pytest.mark.parametrize("case", [*DECODING, "train", "fsdp", "fsdp-experts"])
def test_predicted_memory_is_near_xlas(case):
    assert figures(case).memory == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("case", ["rings", "ring-attention", "slots", "packed", "shared", "train"])
def test_what_the_report_counts_as_hidden_has_work_beside_it(case):
    found = figures(case)
    assert found.hidden > 0.4
    assert found.confirmed > 0.75
