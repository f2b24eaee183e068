"""`quantization: fp8` for an encoder and on the native engine, and `kv_cache_dtype: fp8`."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests import tiny, tiny_mrope
from tests.pipeline import BEST_DEVICE, Pipeline
from triptych.errors import LoadError
from triptych.jobs.job import model_settings
from triptych.kinds import resolve_model
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.quantization import quantize_layers
from triptych.settings import ModelSettings

TALK = [("user", ["what is the weather like today?"])]
ON_GPU = pytest.mark.skipif(not BEST_DEVICE.is_gpu, reason="only a GPU multiplies in FP8")


def rounded(x):
    scale = x.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def round_linears(layers):
    for layer in layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))


class RoundingCache(hf.DynamicCache):
    def update(self, keys, values, *more, **options):
        return super().update(*(x.to(torch.float8_e4m3fn).float() for x in (keys, values)), *more, **options)


async def logprobs(source, device=tiny.CPU, **decoder):
    chunks = await Pipeline(source, device, decoder=decoder).chunks(TALK, 6, logprobs=0, ignore_eos=True)
    tokens = [token for chunk in chunks for token in chunk.token_ids]
    return tokens, torch.tensor([each.value for chunk in chunks for each in chunk.logprobs])


def reference_logprobs(model, source, tokens, **options):
    prompt = tiny.reference_inputs(source, TALK)["input_ids"]
    with torch.inference_mode():
        logits = model(torch.cat((prompt, torch.tensor([tokens[:-1]])), dim=1), **options).logits[0, -len(tokens) :]
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


@pytest.mark.parametrize("setting", ["quantization", "kv_cache_dtype"])
async def test_fp8_equals_transformers_with_the_same_values_rounded(checkpoints, setting):
    source = checkpoints["llama"]
    exact = tiny.reference(source)[0]
    model, options = deepcopy(exact), {}
    if setting == "quantization":
        round_linears(model.model.layers)
    else:
        options = {"past_key_values": RoundingCache()}
    tokens, ours = await logprobs(source, **{setting: "fp8"})
    error = (ours - reference_logprobs(model, source, tokens, **options)).abs().max()
    assert error < (ours - reference_logprobs(exact, source, tokens)).abs().max() / 10


@ON_GPU
@pytest.mark.parametrize("tokens", [1, 300])
def test_fp8_matmuls_equal_a_dense_product_of_the_rounded_values(tokens):
    layers = nn.Sequential(nn.Linear(272, 96)).to("cuda", torch.bfloat16).requires_grad_(False)
    x = torch.randn(tokens, 272).to("cuda", torch.bfloat16)
    expected = rounded(x.float()) @ rounded(layers[0].weight.float()).T + layers[0].bias
    quantize_layers(layers, Device(torch.device("cuda", 0), torch.bfloat16))
    assert layers[0].weight.itemsize == 1
    torch.testing.assert_close(layers(x).float(), expected, atol=0.02, rtol=0.01)


@ON_GPU
async def test_a_decoder_in_fp8_stays_near_transformers_on_a_gpu(checkpoints):
    source = checkpoints["llama"]
    device = Device(torch.device("cuda", 0), torch.bfloat16, BEST_DEVICE.memory)
    tokens, ours = await logprobs(source, device, quantization="fp8", kv_cache_dtype="fp8")
    assert (ours - reference_logprobs(tiny.reference(source)[0], source, tokens)).abs().mean() < 0.5


@ON_GPU
@pytest.mark.parametrize("width", [1152, 4304, 12288])
@pytest.mark.parametrize("name", ["add_rms_norm_", "add_layer_norm_", "silu_mul", "gelu_tanh"])
def test_fused_kernels_equal_torch_and_then_rounding(name, width):
    from triptych.runtime.kernels.gpu import quantize

    torch.manual_seed(0)
    x, y, (weight, bias, _) = torch.randn(3, 3, width).to("cuda", torch.bfloat16)
    total = x.float() + y.float()
    norm = nn.LayerNorm(width, 0.01).requires_grad_(False)
    norm.weight.data, norm.bias.data = weight, bias
    arguments, expected = {
        "add_rms_norm_": ((x, y, weight, 0.01), F.rms_norm(total, (width,), weight.float(), 0.01)),
        "add_layer_norm_": ((x, y, norm), F.layer_norm(total, (width,), weight.float(), bias.float(), 0.01)),
        "silu_mul": ((torch.cat((x, y), dim=1),), F.silu(x.float()) * y),
        "gelu_tanh": ((x,), F.gelu(x.float(), approximate="tanh")),
    }[name]
    values, scales, _ = getattr(quantize, name)(*arguments)
    # A value on the border between two FP8 values may go to either.
    assert torch.isclose(values.float() * scales, rounded(expected), rtol=1e-4, atol=1e-6).float().mean() > 0.995
    if "norm" in name:
        torch.testing.assert_close(x, total.bfloat16())


async def test_an_encoder_in_fp8_equals_transformers_with_the_same_values_rounded(mrope, monkeypatch):
    case = mrope("qwen3_vl")
    image = case.media["image"]
    exact = tiny_mrope.reference_rows(case.source, image)
    model, processor = tiny_mrope.reference(case.source)
    model = deepcopy(model)
    round_linears(model.model.visual.blocks)
    round_linears(model.model.visual.deepstack_merger_list)
    monkeypatch.setattr(tiny_mrope, "reference", lambda source: (model, processor))
    ours = await Pipeline(case.source, encoder={"quantization": "fp8"}).rows(image)
    assert (ours - tiny_mrope.reference_rows(case.source, image)).norm() < (ours - exact).norm() / 10


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "keye", "glm4v"])
async def test_an_encoder_in_fp8_stays_near_the_reference(mrope, name):
    case = mrope(name)
    device = Device(BEST_DEVICE.torch, torch.bfloat16, BEST_DEVICE.memory)
    model = Pipeline(case.source, device, placement="together", encoder={"quantization": "fp8"})
    expected, which = case.rows("image")
    # Tiny random layers amplify the rounding. Unrelated embeddings would differ by 1.4.
    assert ((await model.rows(case.media["image"]))[which] - expected).norm() / expected.norm() < 0.4


def test_a_model_without_an_encoder_refuses_its_quantization(checkpoints):
    with pytest.raises(LoadError, match=r"no use for encoder\.quantization"):
        resolve_model("m", ModelSettings(source=str(checkpoints["llama"]), encoder={"quantization": "fp8"}))


def test_a_job_records_the_encoders_quantization(checkpoints):
    settings = ModelSettings(source=str(checkpoints["smolvlm"]), encoder={"quantization": "fp8"})
    assert model_settings(resolve_model("m", settings), None)["encoder.quantization"] == "fp8"


@pytest.mark.parametrize(("engine", "needs_vllm"), [("auto", "decoder.quantization"), ("native", "")])
def test_fp8_means_vllm_unless_the_config_names_the_native_engine(checkpoints, engine, needs_vllm):
    family = tiny.family(checkpoints["llama"], engine=engine, decoder={"quantization": "fp8"})
    assert family.model.needs_vllm == needs_vllm


def test_the_generic_family_is_refused(checkpoints):
    with pytest.raises(LoadError, match="needs a tuned family"):
        Pipeline(checkpoints["llama"], family="generic", decoder={"quantization": "fp8"})
