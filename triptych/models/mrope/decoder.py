"""The native decoder of most M-RoPE families, which is Llama's with a few differences."""

from triptych.models.llama.decoder import Llama
from triptych.models.loader import TunedDecoderLoader
from triptych.models.mrope.processor import MRopeProcessor


class MRopeDecoderLoader(TunedDecoderLoader[MRopeProcessor]):
    def build(self) -> Llama:
        return Llama(self.processor.text_config, self.processor.traits)
