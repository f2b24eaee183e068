"""Where the CPU kernels cannot run, torch does their work. Each case needs a process of its own."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.manual import ROOT
from triptych.runtime import kernels

HIDE_OPENMP = """
import ctypes, torch

find = ctypes.CDLL.__getitem__

def find_all_but_openmp(library, name):
    if name == "GOMP_parallel":
        raise AttributeError(name)
    return find(library, name)

ctypes.CDLL.__getitem__ = find_all_but_openmp
"""

DECODE = """
import asyncio, json, sys
from pathlib import Path

from tests import tiny
from tests.pipeline import Pipeline
from triptych.runtime.devices.device import claim

source = Path(sys.argv[1])
device = claim("decoder", "auto", 0, Path(sys.argv[2]))
talk = [("user", ["hi"])]
tokens = asyncio.run(Pipeline(source, tiny.CPU).tokens(talk, 8))
expected = tiny.reference_tokens(source, tiny.reference_inputs(source, talk), 8)
cpu_kernels = [name for name in sys.modules if name.startswith("triptych.runtime.kernels.cpu")]
print(json.dumps({"int16": device.fixed_point, "equal": tokens == expected, "cpu_kernels": cpu_kernels}))
"""

MULTIPLY = """
import json, sys, torch
from pathlib import Path

from triptych.runtime.devices.device import claim
from triptych.runtime.devices.tuning import pack_linears

device = claim("encoder", "auto", 0, Path(sys.argv[1]))
network = torch.nn.Sequential(torch.nn.Linear(70, 37)).to(device.dtype).requires_grad_(False)
x = torch.randn(50, 70).to(device.dtype)
expected = network(x)
pack_linears(network, device, rows=1024)
torch.testing.assert_close(network(x), expected, atol=0.02, rtol=0.02)
print(json.dumps({"int16": device.fixed_point, "layer": type(network[0]).__name__}))
"""


def run(program, *arguments, **environment):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | environment).splitlines()[-1])


@pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels run only on Linux")
def test_torchs_linux_wheel_exposes_openmp():
    """Otherwise an upgrade of torch could turn the kernels off, and only the speed would show it."""
    assert kernels.on(torch.zeros(1)).__name__.endswith("cpu.ops")


def test_without_openmp_a_decoder_runs_in_torch(checkpoints, tmp_path):
    assert run(HIDE_OPENMP + DECODE, checkpoints["llama"], tmp_path) == {
        "int16": False,
        "equal": True,
        "cpu_kernels": [],
    }


def test_without_avx2_an_encoders_matmuls_run_in_torch(tmp_path):
    result = run(MULTIPLY, tmp_path, NUMBA_ENABLE_AVX="0")
    assert not result["int16"]
    assert result["layer"] in ("PackedLinear", "Linear")
