"""Whether the generic family can run a checkpoint. Importing this module imports neither torch nor transformers."""

from dataclasses import replace

from triptych.errors import LoadError, TriptychError
from triptych.models.model import Model
from triptych.models.registry import FamilySpec
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings

GENERIC_TEXT = FamilySpec(
    processor="triptych.models.generic.processor:TransformersProcessor",
    native_decoder="triptych.models.generic.decoder:TransformersDecoderLoader",
)
GENERIC_IMAGES = replace(
    GENERIC_TEXT,
    processor="triptych.models.generic.processor:TransformersImageProcessor",
    encoder="triptych.models.generic.encoder:TransformersEncoderLoader",
    modalities=("image",),
)


def generic_family(checkpoint: Checkpoint, settings: ModelSettings | None = None) -> FamilySpec:
    """Tries the model without its weights. If it cannot run, this raises a `LoadError` with the reason."""
    from triptych.models.generic.model import model_class, read_config
    from triptych.models.generic.processor import TransformersImageProcessor, TransformersProcessor

    folder = checkpoint.folder()
    settings = settings or ModelSettings(source=checkpoint.source)
    try:
        config = read_config(folder)
        # A text model such as Gemma 3 1B inherits the modalities of its larger relatives, but has no encoder's config.
        has_images = "image" in model_class(config).input_modalities and bool(config.sub_configs)
        spec = GENERIC_IMAGES if has_images else GENERIC_TEXT
        model = Model(checkpoint.source, settings, checkpoint, spec)
        processor = TransformersImageProcessor(model) if has_images else TransformersProcessor(model)
        _ = processor.attention_specs
        if has_images:
            processor.load_preprocessing()
    except LoadError:
        raise
    except TriptychError as error:
        raise LoadError(f"a trial prompt was refused: {error}") from error
    except Exception as error:
        # The trial runs code of any of hundreds of models, which may fail in any way.
        raise LoadError(f"a trial of it in transformers failed with {type(error).__name__}: {error}") from error
    return spec
