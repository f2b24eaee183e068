"""A model family: a processor, an optional encoder and an optional native decoder."""

from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from triptych.models.model import Model

if TYPE_CHECKING:
    from triptych.models.loader import DecoderLoader, EncoderLoader
    from triptych.models.processor import Processor


class Family:
    """The parts that a model's `FamilySpec` names. Each is imported on first use, so a stage pays only for its own."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.processor: Processor = resolve_name(model.family_spec.processor)(model)

    @cached_property
    def encoder(self) -> "EncoderLoader[Any] | None":
        """A family without an encoder takes only text."""
        path = self.model.family_spec.encoder
        return resolve_name(path)(self.processor) if path else None

    @cached_property
    def native_decoder(self) -> "DecoderLoader[Any] | None":
        """A family without a native decoder runs only on vLLM."""
        path = self.model.family_spec.native_decoder
        return resolve_name(path)(self.processor) if path else None
