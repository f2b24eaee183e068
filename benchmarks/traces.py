"""Three days of traffic for Keye-VL. Each is scaled so that its peak is the full work of 70 of a pool's 100 GPUs."""

from pathlib import Path

import numpy as np

from cluster.planning.files import Offer, Profile, RequestType, Traffic

GPUS, PEAK, P95_SECONDS, START_SECONDS = 100, 70, 2.0, 60.0
PICTURE = Path("picture.jpg")
PICTURE_SIZE = (896, 896)
KINDS = {
    "tags": RequestType(files=(PICTURE,) * 2, output_tokens=16),
    "caption": RequestType(files=(PICTURE,), output_tokens=128),
    "essay": RequestType(prompt_tokens=512, output_tokens=768),
}
# Shares of the work, in the order of the kinds.
_EVEN, _IMAGES, _TEXT = (1 / 3, 1 / 3, 1 / 3), (0.8, 0.15, 0.05), (0.05, 0.15, 0.8)
_LEVELS = {0: 0.5, 4: 0.35, 8: 0.7, 11: 1.0, 16: 0.9, 20: 0.8}
_MIXES = {0: _IMAGES, 4: _IMAGES, 8: _EVEN, 11: _TEXT, 16: _TEXT, 20: _IMAGES}


def _bursts() -> dict[float, float]:
    """Nothing from 20 to 7. By day, every two hours, five times the usual for 20 minutes, reached within 3."""
    levels = {7.0: 0.0, 7.5: 0.2, 19.5: 0.2, 20.0: 0.0}
    for hour in range(8, 19, 2):
        levels |= {hour + minute / 60: level for minute, level in ((0, 0.2), (3, 1.0), (23, 1.0), (26, 0.2))}
    return levels


SHAPES: dict[str, dict[float, np.ndarray]] = {
    "constant mix": {hour: level * np.array(_EVEN) for hour, level in _LEVELS.items()},
    "shifting mix": {hour: level * np.array(_MIXES[hour]) for hour, level in _LEVELS.items()},
    "bursts, idle nights": {hour: level * np.array(_EVEN) for hour, level in _bursts().items()},
}


def trace(name: str, profile: Profile) -> Traffic:
    work = [sum(costs[kind].work for stage, costs in profile.stages.items() if stage != "media") for kind in KINDS]
    return Traffic(
        model="vision",
        kinds=KINDS,
        hours={hour: dict(zip(KINDS, PEAK * shares / work, strict=True)) for hour, shares in SHAPES[name].items()},
        p95_seconds=P95_SECONDS,
        start_seconds=START_SECONDS,
        accelerators={profile.accelerator: Offer(gpus=GPUS)},
    )
