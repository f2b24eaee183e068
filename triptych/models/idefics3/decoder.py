"""Idefics3's native decoder, which is Llama's under another prefix."""

from triptych.models.llama.decoder import LlamaLoader


class Idefics3DecoderLoader(LlamaLoader):
    prefix = "model.text_model."
