"""The native engine against compressed-tensors' own dequantisation, which is installed with vLLM."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file

from tests import tiny, tiny_fp8
from triptych.models.loader import open_weights


@pytest.mark.parametrize("name", ["ct_tensor", "ct_channel", "ct_block"])
def test_fp8_weights_equal_those_of_compressed_tensors(checkpoints, tmp_path, name):
    source, _ = tiny_fp8.write(checkpoints["llama"], tmp_path, name)
    scheme = QuantizationArgs(**tiny_fp8.FORMATS[name].config["config_groups"]["group_0"]["weights"])
    stored = load_file(source / "model.safetensors")
    ours = open_weights(tiny.family(source).model)
    quantized = [key for key in stored if f"{key}_scale" in stored]
    assert len(quantized) == 13
    for key in quantized:
        assert torch.equal(ours[key][...], dequantize(stored[key], stored[f"{key}_scale"], args=scheme))
