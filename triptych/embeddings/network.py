"""The network of an embedding model or a reranker: transformers' own, then pooling, then the head."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from triptych.embeddings.head import load_head
from triptych.embeddings.layout import Layout, is_dual_encoder
from triptych.embeddings.pooling import pool
from triptych.embeddings.types import EncoderInput
from triptych.errors import LoadError
from triptych.models.generic.model import load_whole
from triptych.models.model import Model
from triptych.models.processor import reading_config
from triptych.runtime.devices.device import Device

# Of these encoder-decoders, only the encoder is used.
_T5_TYPES = ("t5", "mt5", "umt5")


def read_config(model: Model) -> PreTrainedConfig:
    config = model.checkpoint.config
    trusted = model.settings.trust_remote_code
    if config.get("auto_map") and not trusted and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise LoadError("it runs on code of its own. Read that code, and then set trust_remote_code: true")
    with reading_config():
        return AutoConfig.from_pretrained(model.checkpoint.folder(), trust_remote_code=trusted)


def build_without_weights(model: Model, layout: Layout, config: PreTrainedConfig) -> Any:
    """The transformer on the meta device, where it takes no memory."""
    auto_class: Any = transformers.AutoModel
    if not (layout.pooling or is_dual_encoder(model.checkpoint)):
        auto_class = transformers.AutoModelForSequenceClassification
    elif config.model_type in _T5_TYPES:
        auto_class = transformers.AutoModelForTextEncoding
    elif config.is_encoder_decoder:
        raise LoadError(f"it is an encoder-decoder, and of those only {', '.join(_T5_TYPES)} make embeddings")
    with reading_config(), torch.device("meta"):
        return auto_class.from_config(deepcopy(config), trust_remote_code=model.settings.trust_remote_code)


class PoolingNetwork:
    def __init__(
        self, model: Model, layout: Layout, config: PreTrainedConfig, pad_token_id: int, device: Device
    ) -> None:
        self._pooling = layout.pooling
        self._is_dual_encoder = is_dual_encoder(model.checkpoint)
        self._device = device
        text_config = config.get_text_config()
        text_config.use_cache = False
        if not self._pooling and not self._is_dual_encoder:
            # A decoder that classifies finds its last token by the config's padding token.
            if getattr(text_config, "pad_token_id", None) is None:
                text_config.pad_token_id = pad_token_id
            pad_token_id = text_config.pad_token_id
        self._pad_token_id = pad_token_id
        model_class = type(build_without_weights(model, layout, config))
        # BERT's own pooler is not used beside a Pooling module, and many checkpoints leave it out.
        unused = ("pooler.",) if self._pooling else ()
        self._transformer = load_whole(model_class, model, config, device, unused)
        self._head = load_head(model, layout, device.torch)

    def __call__(self, inputs: list[EncoderInput]) -> Tensor:
        """The inputs are all images or all texts. It returns [inputs, width] in float32."""
        features = {name: self._stacked(name, inputs) for name in inputs[0].features}
        if inputs[0].is_image:
            vectors = self._transformer.get_image_features(**features).pooler_output
        elif self._is_dual_encoder:
            vectors = self._transformer.get_text_features(**features).pooler_output
        elif self._pooling:
            hidden = self._transformer(**features)[0]
            starts = torch.tensor([each.prompt_tokens for each in inputs], device=hidden.device)
            after_prompt = torch.arange(hidden.shape[1], device=hidden.device) >= starts[:, None]
            vectors = pool(hidden, features["attention_mask"].bool() & after_prompt, self._pooling)
        else:
            vectors = self._transformer(**features).logits
        return self._head(vectors.float())

    def _stacked(self, name: str, inputs: list[EncoderInput]) -> Tensor:
        """Texts are padded on the right, so that a text's positions do not depend on its batch."""
        rows = [each.features[name] for each in inputs]
        shape = (len(rows), *max(row.shape for row in rows))
        stacked = np.full(shape, self._pad_token_id if name == "input_ids" else 0, rows[0].dtype)
        for target, row in zip(stacked, rows, strict=True):
            target[: len(row)] = row
        tensor = torch.from_numpy(stacked)
        return tensor.to(self._device.torch, self._device.dtype if tensor.is_floating_point() else None)
