"""The layouts in which checkpoints store a layer's experts."""

from typing import Any

from torch import Tensor

_GATE_UP = "experts.gate_up_proj"
_DOWN = "experts.down_proj"


def in_stored_layout(targets: dict[str, Tensor], stored: dict[str, Any]) -> dict[str, Tensor]:
    """Replaces the stacked experts in `targets`, [experts, out, in], with views named and shaped as those `stored`."""
    targets = dict(targets)
    for block in [name.removesuffix(_GATE_UP) for name in targets if name.endswith(_GATE_UP)]:
        gate_up = targets.pop(block + _GATE_UP)
        down = targets.pop(block + _DOWN)
        stacked = {block + _GATE_UP: gate_up, block + _DOWN: down}
        if not stacked.keys() & stored.keys():
            for number in range(len(down)):
                views = (*gate_up[number].chunk(2), down[number])
                for part, view in zip(("gate", "up", "down"), views, strict=True):
                    targets[f"{block}experts.{number}.{part}_proj.weight"] = view
        # Qwen3-VL publishes [experts, in, out]. Either tensor may be square, but not both, so both decide.
        elif all(name in stored and stored[name].get_shape() == list(view.mT.shape) for name, view in stacked.items()):
            targets |= {name: view.mT for name, view in stacked.items()}
        else:
            targets |= stacked
    return targets
