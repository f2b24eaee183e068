"""The encoder stage of a replayed pipeline. It records `encode_prompt`, and stops before the latents are made."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from triptych.errors import BadRequest
from triptych.imagegen.diffusers.architectures import replay_spec
from triptych.imagegen.diffusers.call_options import check_output_size
from triptych.imagegen.diffusers.replay.pipeline import StagePipeline, stop
from triptych.imagegen.diffusers.replay.recording import Recording, map_nested
from triptych.imagegen.diffusers.speed.text_encoder import GraphedTextEncoder
from triptych.imagegen.diffusers.text_encoder import PromptEncoder
from triptych.imagegen.types import ImageParams, SourceImages
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_embeddings


class RecordingEncoder(PromptEncoder[Recording]):
    def __init__(self, model: Model, device: Device) -> None:
        super().__init__(device)
        self._stage = StagePipeline(model, "encoder", device)
        spec = replay_spec(model.checkpoint)
        assert spec
        self._max_tokens = spec.max_text_tokens
        network = self._stage.loaded.text_encoder
        _drop_unread_layers(network, spec.text_layers)
        # On a shared GPU the weights move after the load, and a graph would keep their old addresses.
        if spec.padded_text_tokens and device.is_gpu and not device.sleep:
            network.forward = GraphedTextEncoder(network.forward, spec.padded_text_tokens, device)

    def make_conditions(self, params: ImageParams, sources: SourceImages) -> tuple[ImageParams, Recording]:
        original = self._stage.tasks.pipeline(params.task)
        prompts = []

        def encode_prompt(**arguments: Any) -> Any:
            result = self.cache.get(params.task, arguments, partial(original.encode_prompt, **arguments))
            if self._max_tokens and (count := result[0].shape[1]) > self._max_tokens:
                message = f"With its images it takes {count:,} tokens, but this model reads {self._max_tokens:,}."
                raise BadRequest(message, "context_length_exceeded").at("prompt")
            prompts.append(map_nested(to_embeddings, Tensor, result))
            return result

        def prepare_latents(*args: Any, **kwargs: Any) -> None:
            arguments = inspect.signature(original.prepare_latents).bind(*args, **kwargs).arguments
            stop((arguments["width"], arguments["height"]))

        replaced = {"encode_prompt": encode_prompt, "prepare_latents": prepare_latents}
        size = self._stage.run(self._stage.with_stand_ins(params, replaced), params, sources)
        check_output_size(params, size)
        if params.size and size != params.size:
            # The pipeline has chosen another size than it was offered. Later stages must offer it the same again.
            params = replace(params, output_size=size)
        return replace(params, size=params.size or size), Recording(sources, prompts)


def _drop_unread_layers(text_encoder: Any, num_layers: int | None) -> None:
    """The pipeline reads only hidden states, and perhaps none from the last layers."""
    if hasattr(text_encoder, "lm_head"):
        text_encoder.lm_head = nn.Identity()
    if num_layers:
        decoder = text_encoder.get_decoder()
        decoder.layers = decoder.layers[:num_layers]
