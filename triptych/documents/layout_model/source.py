"""The layout model's checkpoint."""

from triptych.errors import LoadError
from triptych.runtime.checkpoints.source import Checkpoint, resolve
from triptych.settings import LayoutSettings


def resolve_layout(settings: LayoutSettings) -> Checkpoint:
    """Reads its config.json, and downloads no weights."""
    checkpoint = resolve(settings.source, settings.revision)
    model_type = checkpoint.config.get("model_type")
    if model_type != "pp_doclayout_v3":
        raise LoadError(f"layout.source must be a PP-DocLayoutV3 checkpoint, but its model_type is {model_type!r}")
    return checkpoint
