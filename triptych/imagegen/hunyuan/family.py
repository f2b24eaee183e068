"""The checkpoint: its config, its tensors by stage, its reference images, and its conversations."""

from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerFast
from transformers.models.siglip2.image_processing_siglip2 import get_image_size_for_max_num_patches

from triptych.errors import LoadError
from triptych.imagegen.hunyuan.backbone import Backbone, BackboneConfig
from triptych.imagegen.hunyuan.encoder import ReferenceImageEncoder
from triptych.imagegen.hunyuan.sequence import TokenSequence
from triptych.imagegen.hunyuan.shards import Shard, add_up_blocks, shard_shape
from triptych.imagegen.hunyuan.sizes import nearest, trained_sizes
from triptych.imagegen.types import Size
from triptych.models.loader import EncoderLoader, load_weights
from triptych.models.multimodal import MultimodalProcessor, Prepared
from triptych.runtime.checkpoints import weights
from triptych.runtime.checkpoints.allocate import allocate
from triptych.runtime.checkpoints.config import ConfigDict
from triptych.runtime.checkpoints.source import read_json
from triptych.runtime.devices.device import Device
from triptych.text.template import ChatTemplate
from triptych.text.vocabulary import Vocabulary
from triptych.types import ChatOptions, Detail, MediaInfo, Message, Prompt

M = TypeVar("M", bound=nn.Module)

# Turns are put together from tokens, a part at a time. The template is only for what opens a chat's answer.
_OPENING = "{% if enable_thinking %}<think>{% endif %}"
_SPEAKERS = {"system": "", "user": "User: ", "assistant": "Assistant: "}
_PARTS = ("model.", "lm_head.", "vae.decoder.", "final_layer.", "time_embed_2.", "guidance_emb.", "timestep_r_emb.")
_ASSUMED = {"patch_size": 1, "img_proj_type": "unet", "hidden_act": "silu", "use_qk_norm": True, "use_cla": False}
# The published config.json leaves these to the defaults in the vendor's config class.
_DEFAULTS = {"patch_embed_hidden_dim": 1024, "image_base_size": 1024}


class HunyuanImage3(MultimodalProcessor):
    wraps_answers = True

    def read_config(self) -> PreTrainedConfig:
        self.facts = facts = ConfigDict(_DEFAULTS | self.model.checkpoint.config)
        facts["vae"].require("scaling_factor", "ffactor_temporal", "latent_channels")
        facts["vit"].require("patch_size")
        for key, value in _ASSUMED.items():
            if facts.get(key, value) != value:
                raise LoadError(f"config.json has {key} {facts[key]}; only {value} is supported")
        self.scale: int = facts["vae"]["ffactor_spatial"]
        self.slots: int = facts["vit_processor"]["max_num_patches"]
        self.guided, self.mean_flow = bool(facts.get("cfg_distilled")), bool(facts.get("use_meanflow"))
        return PreTrainedConfig(**{key: facts[key] for key in ("vocab_size", "hidden_size", "max_position_embeddings")})

    @cached_property
    def shape(self) -> BackboneConfig:
        facts = self.facts

        def by_layer(key: str) -> tuple[int, ...]:
            layers, value = facts["num_hidden_layers"], facts[key]
            return tuple(value[:layers] if isinstance(value, list) else [value] * layers)

        widths = by_layer("moe_intermediate_size")
        return BackboneConfig(
            *(facts[key] for key in ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads")),
            *(facts[key] for key in ("attention_head_dim", "rope_theta", "rms_norm_eps")),
            experts=by_layer("num_experts"),
            chosen=by_layer("moe_topk"),
            expert_width=widths,
            shared_width=tuple(width * n for width, n in zip(widths, by_layer("num_shared_expert"), strict=True)),
        )  # type: ignore[misc]

    @cached_property
    def tokenizer(self) -> Any:
        """Its own class is code in the checkpoint, and adds only the template."""
        if not (file := self.folder / "tokenizer.json").exists():
            raise LoadError(f"{self.folder} has no tokenizer.json")
        return PreTrainedTokenizerFast(tokenizer_file=str(file), eos_token="<|endoftext|>")

    @cached_property
    def generation(self) -> dict[str, Any]:
        """Only this file says which variant it is."""
        return read_json(self.folder / "generation_config.json")

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, _OPENING, self.context, self.as_part)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """A text answer also ends where the model would begin an image."""
        return Vocabulary(self.tokenizer, self.shape.vocab_size, self.marks("</answer>", "<boi>"))

    @cached_property
    def sizes(self) -> dict[Size, int]:
        """Each size's ratio token."""
        known, sizes = self.tokenizer.added_tokens_encoder, trained_sizes(self.facts["image_base_size"])
        return {size: known[name] for n, size in enumerate(sizes) if (name := f"<img_ratio_{n}>") in known}

    @property
    def instructed(self) -> bool:
        """The base model's sequences have no speakers and no answer tags."""
        return self.generation.get("sequence_template") == "instruct"

    def marks(self, *names: str) -> Any:
        if missing := [name for name in names if self.tokenizer.backend_tokenizer.token_to_id(name) is None]:
            raise LoadError(f"the tokenizer lacks {', '.join(missing)}")
        return tuple(map(self.tokenizer.backend_tokenizer.token_to_id, names))

    def begin_image(self, script: TokenSequence) -> TokenSequence:
        """Up to the ratio token."""
        return script.add(*self.marks("<boi>", f"<img_size_{self.facts['image_base_size']}>"))

    def prepare(self, key: str, image: Image.Image, detail: Detail) -> Prepared:
        """The model has one way to see an image, whatever the `detail`."""
        size, side = nearest(list(self.sizes), image.size), self.facts["vit"]["patch_size"]
        height, width = get_image_size_for_max_num_patches(image.height, image.width, side, self.slots)
        small = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        patches = small.reshape(height // side, side, width // side, side, 3).swapaxes(1, 2)
        grid = (size[1] // self.scale, size[0] // self.scale, *patches.shape[:2])
        pieces = [np.asarray(ImageOps.fit(image, size, Image.Resampling.LANCZOS)), np.ascontiguousarray(patches)]
        return MediaInfo(key, grid, self.image_tokens(image.width, image.height, detail)), pieces

    def image_tokens(self, width: int, height: int, detail: Detail) -> int:
        """A timestep, the VAE's latents, and the vision encoder's slots."""
        width, height = nearest(list(self.sizes), (width, height))
        return 1 + (height // self.scale) * (width // self.scale) + self.slots

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        opening = self.template.encode(self.render(messages, options))
        return self.conversation(messages, speakers=True).add(*opening).prompt()

    def conversation(self, messages: list[Message], speakers: bool) -> TokenSequence:
        """Up to where the assistant goes on. Messages of one role in a row are one turn."""
        script, plain = TokenSequence(self.marks("<|startoftext|>")), self.template.encode_plain
        for role, turn in groupby(messages, key=lambda message: message.role):
            script = script.add(*plain(_SPEAKERS[role] * speakers))
            for message in turn:
                if thought := message.extras.get("reasoning_content"):
                    script = self.tagged(script, "think", plain(thought))
                for part in message.parts:
                    if isinstance(part, MediaInfo):
                        script = self._reference(script, part)
                    elif isinstance(part, str) and role == "system":
                        script = script.add(*plain(part))
                    elif isinstance(part, str):
                        tags = self.marks("<answer>", "</answer>") if speakers and role == "assistant" else ()
                        script = script.add_conditioning([*tags[:1], *plain(part), *tags[1:]])
            script = script.add(*plain("\n\n" * speakers))
        return script.add(*plain(_SPEAKERS["assistant"] * speakers))

    def tagged(self, script: TokenSequence, tag: str, tokens: list[int]) -> TokenSequence:
        opening, closing = self.marks(f"<{tag}>", f"</{tag}>")
        return script.add(opening).add_conditioning(tokens).add(closing)

    def _reference(self, script: TokenSequence, media_info: MediaInfo) -> TokenSequence:
        script = self.begin_image(script).add(
            self.sizes[media_info.grid[1] * self.scale, media_info.grid[0] * self.scale]
        )
        marks = self.marks("<timestep>", "<img>", "<joint_img_sep>")
        return script.reference(media_info.key, media_info.grid, self.slots, marks).add(*self.marks("<eoi>"))

    def decoder_tensor(self, name: str) -> str:
        return name if name.startswith("lm_head.") else "model." + name.replace("embed_tokens.", "wte.")

    def load_decoder(self, device: Device, writes: bool = True) -> Backbone:
        """This rank's part of it."""
        ranks = device.ranks
        backbone = allocate(lambda: Backbone(shard_shape(self.shape, ranks.size), writes), device)
        targets = weights.slots(backbone, self.decoder_tensor)
        self._fill_part(targets, ("model.layers.",), lambda name, stored: Shard(name, stored, self.shape, ranks))
        add_up_blocks(backbone, ranks)
        return backbone

    def load_part(self, build: Callable[[], M], device: Device, prefix: str = "") -> M:
        """A network whose tensors have their published names, after `prefix`."""
        network = allocate(build, device)
        targets = weights.slots(network, lambda name: prefix + name)
        self._fill_part(targets, tuple({prefix or name.partition(".")[0] + "." for name in targets}))
        return network

    def _fill_part(self, targets: dict[str, Any], own: tuple[str, ...], arrange: Any = None) -> None:
        """A further tensor is unexpected if its name begins with one of `own`, or belongs to no stage."""

        def skip(name: str) -> bool:
            return not name.startswith(own) and (
                name.startswith(_PARTS) or self.model.family_spec.is_encoder_tensor(name)
            )

        load_weights(self.model, targets, skip, arrange)


class HunyuanEncoderLoader(EncoderLoader[HunyuanImage3]):
    def build(self) -> nn.Module:
        return ReferenceImageEncoder(self.processor.facts)

    def checkpoint_name(self, name: str) -> str:
        return name.removeprefix("latent_embedder.")
