"""Each argument and class that we use, against the installed vLLM. No engine starts.

Without a GPU, the official wheel needs VLLM_TARGET_DEVICE=cpu, and CUDA_VISIBLE_DEVICES set but empty.
"""

import dataclasses
import inspect
import json
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.logprobs import Logprob
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers import renderer_from_config
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.engine import FINISH_REASON_STRINGS
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.stats import IterationStats, SchedulerStats
from vllm.v1.spec_decode.metrics import SpecDecodingStats
from vllm.v1.structured_output.backend_guidance import GuidanceBackend

from tests import mrope_cases, tiny, tiny_qwen3_5
from tests.pictures import noise
from tests.pipeline import Pipeline
from tests.tools import ORDER, tool
from triptych.engines.vllm import engine, requests
from triptych.engines.vllm.arguments import engine_arguments
from triptych.engines.vllm.stats import Steps, StepStats
from triptych.models.adapters.weights import write_decoder_part
from triptych.models.registry import FAMILIES
from triptych.runtime.devices.transfer import to_tensor
from triptych.settings import _VLLM_RESERVED
from triptych.types import ChatOptions, Message, SamplingParams, TokenLogprobs


def config_of(family, gpu_memory=0.5, cache=None):
    return AsyncEngineArgs(**engine_arguments(family.processor, gpu_memory, cache)).create_engine_config(
        engine._AS_A_SERVER
    )


@pytest.mark.parametrize("module", ["internals", "mrope_input", "mrope", "hybrid", "mbart", "worker"])
def test_every_name_that_we_import_is_still_there(module):
    import_module(f"triptych.engines.vllm.{module}")


def test_vllm_knows_our_architectures_and_the_reserved_arguments():
    stock_processors = ("triptych.models.processor", "triptych.models.idefics3")
    stock = {name for name, spec in FAMILIES.items() if spec.processor.startswith(stock_processors)}
    assert stock <= set(ModelRegistry.get_supported_archs())
    assert _VLLM_RESERVED.keys() <= {field.name for field in dataclasses.fields(AsyncEngineArgs)}


def test_every_setting_reaches_vllms_config(checkpoints):
    speculative = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    decoder = {"tensor_parallel": 2, "speculative": speculative, "quantization": "fp8", "max_running": 7}
    decoder |= {"kv_cache_tokens": 769, "vllm": {"max_num_batched_tokens": 4096}}
    config = config_of(tiny.family(checkpoints["qwen3"], dtype="bfloat16", decoder=decoder))
    parallel, cache, scheduler = config.parallel_config, config.cache_config, config.scheduler_config
    assert (parallel.world_size, parallel.distributed_executor_backend) == (2, "mp")
    assert (config.speculative_config.num_speculative_tokens, config.model_config.quantization[:3]) == (3, "fp8")
    assert (scheduler.max_num_seqs, scheduler.max_num_batched_tokens) == (7, 4096)
    # Two layers of keys and values, for one head of 32 values of two bytes.
    assert (cache.kv_cache_memory_bytes, cache.gpu_memory_utilization) == (1024 * 2 * 2 * 32 * 2, 0.45)
    assert (cache.enable_prefix_caching, config.model_config.logprobs_mode) == (True, "raw_logprobs")


def test_a_replica_that_spans_nodes_uses_rays_executor(checkpoints):
    family = tiny.family(checkpoints["qwen3"], decoder={"pipeline_parallel": 2, "span_nodes": True})
    parallel = config_of(family).parallel_config
    assert (parallel.pipeline_parallel_size, parallel.use_ray) == (2, True)


async def test_vllm_takes_a_request_with_every_option(checkpoints, adapters, tmp_path):
    family = tiny.family(checkpoints["smolvlm"], adapters={"both": str(adapters["both"] / "adapter")})
    config, stages = config_of(family, cache=tmp_path), Pipeline(checkpoints["smolvlm"])
    assert not config.model_config.supports_multimodal_inputs
    folder = write_decoder_part(family.model.adapters["both"], checkpoints["smolvlm"], tmp_path / "adapter")
    peft = PEFTHelper.from_dict(json.loads((folder / "adapter_config.json").read_text()))
    peft.validate_legal(config.lora_config)
    assert peft.vllm_lora_scaling_factor == 1

    media_info, pieces = stages.prepare(noise(0))
    prompt = stages.media.prompt([Message("user", (media_info,))], ChatOptions(schema=ORDER, tools=(tool("a"),)))
    given = requests.engine_prompt(prompt, [await stages.encoder.encode(pieces)], config.model_config.dtype)
    sampling = SamplingParams(5, 0.5, 0.9, 3, 0.05, -1, 0.1, 0.2, 1.1, {4: 1.0}, frozenset({9}), logprobs=20)
    renderer = renderer_from_config(config)
    (rendered,) = await renderer.render_cmpl_async([given])
    request = InputProcessor(config, renderer).process_inputs(
        "id",
        rendered,
        requests.sampling_params(sampling, prompt.form.grammar),
        supported_tasks=("generate",),
        lora_request=LoRARequest("both", 1, str(folder)),
    )
    assert list(request.prompt_token_ids) == prompt.token_ids
    assert request.prompt_is_token_ids.count(False) == media_info.tokens
    assert torch.equal(request.prompt_embeds, given["prompt_embeds"])
    params = request.sampling_params
    assert (params.stop_token_ids, params.eos_token_id, params.seed) == ([9], None, 2**63 - 1)


def test_vllms_grammars_take_a_tokenizer_with_more_tokens_than_the_model(checkpoints, tmp_path):
    family = tiny.family(checkpoints["smolvlm"])
    config = config_of(family, cache=tmp_path)
    size = config.model_config.get_vocab_size()
    assert len(hf.AutoTokenizer.from_pretrained(checkpoints["smolvlm"])) == size + 1
    tokens = GuidanceBackend(config, cached_tokenizer_from_config(config.model_config), size).ll_tokenizer
    assert (tokens.vocab_size, tokens.eos_token) == (size, family.processor.vocabulary.eos)


def test_each_start_of_a_model_has_the_same_folder_and_so_the_same_compile_cache(nemotron, tmp_path):
    first, second = (config_of(tiny.family(nemotron), cache=tmp_path).model_config for _ in range(2))
    assert (first.model, first.tokenizer) == (second.model, second.tokenizer)


def test_on_a_shared_gpu_vllm_can_sleep_and_has_a_kv_cache_of_a_fixed_size(checkpoints):
    family = tiny.family(checkpoints["qwen3"], dtype="bfloat16", decoder={"kv_cache_tokens": 769})
    arguments = AsyncEngineArgs(**engine_arguments(family.processor, 0.96, None, sleeps=True))
    assert (arguments.enable_sleep_mode, arguments.kv_cache_memory_bytes) == (True, 1024 * 2 * 2 * 2 * 32 * 2)
    inspect.signature(AsyncLLM.sleep).bind("self", level=1)
    inspect.signature(AsyncLLM.wake_up).bind("self")


@pytest.mark.parametrize(
    ("gpu_memory", "settings", "is_ours"),
    [
        (0.75, {}, True),
        (1, {"placement": "together"}, True),
        (1, {}, False),
        (0, {}, False),
        (0.75, {"decoder": {"kv_cache_tokens": 769}}, False),
        (0.75, {"decoder": {"vllm": {"kv_cache_memory_bytes": 2**20}}}, False),
    ],
)
def test_our_worker_sizes_the_kv_cache_only_beside_other_processes(nemotron, tmp_path, gpu_memory, settings, is_ours):
    arguments = engine_arguments(tiny.family(nemotron, **settings).processor, gpu_memory, tmp_path)
    assert ("worker_cls" in arguments) == is_ours


def test_our_worker_counts_its_own_peak_and_never_reads_the_gpus_free_memory(checkpoints, monkeypatch):
    """vLLM's own method runs, around a stand-in for the allocator."""
    gib = 2**30
    config = config_of(tiny.family(checkpoints["qwen3"]))
    worker = object.__new__(resolve_obj_by_qualname(config.parallel_config.worker_cls))
    peaks = [30 * gib]
    vars(worker).update(vars(config), vllm_config=config, device=None, requested_memory=40 * gib)
    worker.init_snapshot = SimpleNamespace(free_memory=70 * gib)
    worker.model_runner = SimpleNamespace(profile_run=lambda **_: peaks.append(18 * gib))
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda _: peaks.clear())
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", lambda _: max(peaks))
    monkeypatch.delattr(torch.accelerator, "get_memory_info")
    assert worker.determine_available_memory() == (40 - 18 - 2) * gib
    if hasattr(config.cache_config, "enable_extensible_kv_cache"):
        assert hasattr(type(worker).__base__, "extensible_kv_cache_unsupported_reason")


def built(config, source):
    """The plugin builds on this build's layers, in a group of one process, and takes every tensor."""
    network, _ = ModelRegistry.resolve_model_cls(config.model_config.architectures, config.model_config)
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{config.model_config.model}/group", 0, "gloo")
        # vLLM makes the group for experts only if the current model has any.
        destroy_model_parallel()
        initialize_model_parallel()
        model = network(vllm_config=config)
    assert model.load_weights(load_file(source / "model.safetensors").items()) >= dict(model.named_parameters()).keys()
    return model


def test_the_nemotron_plugin_is_registered_and_fits_vllms_layers(nemotron, tmp_path):
    assert len(built(config_of(tiny.family(nemotron, dtype="float32"), cache=tmp_path), nemotron).layers) == 4


@pytest.mark.parametrize("name", [name for name in mrope_cases.WITH_MOE if name != "ernie"])
async def test_the_mrope_plugin_fits_vllms_layers_and_takes_our_requests(mrope, name, tmp_path):
    source = mrope(name).source
    config, stages = config_of(tiny.family(source, dtype="float32"), cache=tmp_path), Pipeline(source)
    model, renderer = built(config, source), renderer_from_config(config)
    assert config.model_config.uses_mrope
    if name == "qwen3_vl":
        model.set_aux_hidden_state_layers((1,))
        assert supports_eagle3(model) and model.language_model.model.aux_hidden_state_layers == (1,)
    media_info, pieces = stages.prepare(mrope(name).media["video"])
    prompt, rows = (
        stages.media.prompt([Message("user", (media_info,))], ChatOptions()),
        await stages.encoder.encode(pieces),
    )
    given = await requests.engine_input(renderer, prompt, [rows], torch.float32)
    params = requests.sampling_params(SamplingParams(5), None)
    features = InputProcessor(config, renderer).process_inputs("id", given, params, ("generate",)).mm_features
    assert model.get_mrope_input_positions(prompt.token_ids, features)[0].tolist() == prompt.positions.tolist()

    is_row = torch.isin(torch.arange(len(prompt.token_ids)), torch.tensor(prompt.media[0].indices))
    embedded = model.embed_multimodal(rows=[feature.data["rows"].data for feature in features])
    x = model.embed_input_ids(torch.tensor(prompt.token_ids), embedded, is_multimodal=is_row)
    assert torch.equal(x[is_row], to_tensor(rows)[:, : x.shape[1]])


def test_qwen3_5s_plugin_is_a_hybrid_whose_states_keep_the_configs_float32(tmp_path):
    family = tiny.family(tiny_qwen3_5.write("qwen3_5", tmp_path / "source"), dtype="bfloat16")
    arguments = engine_arguments(family.processor, 0.5, tmp_path)
    assert arguments["mamba_ssm_cache_dtype"] == "float32"
    config = AsyncEngineArgs(**arguments).create_engine_config(engine._AS_A_SERVER).model_config
    assert config.is_hybrid and config.uses_mrope


def test_the_calls_fit_asyncllm():
    inspect.signature(AsyncLLM.from_vllm_config).bind("config", stat_loggers=[], disable_log_stats=True)
    inspect.signature(AsyncLLM.generate).bind("self", "prompt", "params", "id", lora_request=None, priority=1)
    inspect.signature(AsyncLLM.add_lora).bind("self", "request")
    inspect.signature(AsyncLLM.shutdown).bind("self")
    assert isinstance(AsyncLLM.errored, property)
    assert {"renderer", "model_config"} <= set(AsyncLLM.__init__.__code__.co_names)
    inspect.signature(engine.current_platform.get_device_total_memory).bind()


def test_vllms_outputs_have_what_we_read():
    assert {"outputs", "num_cached_tokens"} <= inspect.signature(RequestOutput).parameters.keys()
    assert {"token_ids", "logprobs", "finish_reason"} <= inspect.signature(CompletionOutput).parameters.keys()
    assert {"stop", "length", "error"} <= set(FINISH_REASON_STRINGS)
    logprobs = {7: Logprob(-3.0, rank=9), 1: Logprob(-0.1, rank=1)}
    assert requests.token_logprobs(7, logprobs, 1) == TokenLogprobs(-3.0, [(1, -0.1)])


def test_vllm_calls_our_stat_logger(checkpoints):
    config, counts = config_of(tiny.family(checkpoints["qwen3"])), {"queued": 0}
    config.cache_config.num_gpu_blocks = 10
    loggers = StatLoggerManager(
        config, [0], [partial(StepStats, counts=counts, steps=Steps())], enable_default_loggers=False
    )
    loggers.log_engine_initialized()
    step, iteration = SchedulerStats(num_running_reqs=2, kv_cache_usage=0.5), IterationStats()
    (holder,) = [stats for stats in (step, iteration) if hasattr(stats, "num_preempted_reqs")]
    holder.num_preempted_reqs = 3
    step.spec_decoding_stats = SpecDecodingStats(3, num_accepted_tokens=4)
    loggers.record(step, iteration, engine_idx=0)
    assert [counts[name] for name in ("running", "kv_pages_held", "preemptions", "accepted")] == [2, 5, 3, 4]
