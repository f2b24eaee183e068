"""Triton's own compiler says how much shared memory the kernels need on each GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu_targets import TARGETS
from tests.manual import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(sys.platform != "linux", reason="Triton runs only on Linux"),
    pytest.mark.parametrize("capability", TARGETS, ids="sm{}".format),
]

FROM_FP8 = "prefill 128 from FP8"
# These rows and keys were the fastest on an H100.
H100_TILES = {
    "prefill 64 in 16 bits": [128, 64],
    "prefill 128 in 16 bits": [128, 64],
    FROM_FP8: [128, 64],
    "decode 128 in 16 bits": [16, 64],
    "vision 80 in 16 bits": [128, 64],
    "prefill 64 in 32 bits": [128, 64],
    "prefill 128 in 32 bits": [128, 32],
    "decode 128 in 32 bits": [16, 32],
    "vision 80 in 32 bits": [32, 32],
}


def compiled(capability, group):
    command = [sys.executable, "-m", "tests.gpu_targets", str(capability), group]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}))


def test_the_attention_kernels_fit_in_shared_memory(capability):
    kernels = compiled(capability, "attention")
    assert kernels.keys() | {FROM_FP8} == H100_TILES.keys()
    assert (FROM_FP8 in kernels) == (capability >= 89)
    for name, kernel in kernels.items():
        assert 0 < kernel["shared"] <= TARGETS[capability].shared_memory, name
    if capability == 90:
        assert {name: kernel["tiles"] for name, kernel in kernels.items()} == H100_TILES


def test_wide_heads_with_a_window_a_soft_cap_and_sinks_fit_in_shared_memory(capability):
    kernels = compiled(capability, "wide_attention")
    assert len(kernels) == 8
    for name, kernel in kernels.items():
        assert 0 < kernel["shared"] <= TARGETS[capability].shared_memory, name


def test_the_moe_and_fp8_kernels_fit_in_shared_memory(capability):
    shared = compiled(capability, "matmuls")
    assert ("_linear" in shared) == (capability >= 89)
    assert 0 < max(shared.values()) <= TARGETS[capability].shared_memory, shared
