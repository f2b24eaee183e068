"""What the diffusion stage needs from a model."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from triptych.imagegen.types import ImageParams, Tensors


@dataclass(eq=False)
class Trajectory:
    """One image on its way from noise. `guess` is the latest step's estimate of the final latents."""

    steps: int
    latents: Tensor
    guess: Tensor
    done: int


class Denoiser(Protocol):
    def begin(self, params: ImageParams, seed: int, conditions: Any, start: Tensors) -> Trajectory:
        """`conditions` are from the encoder or the decoder, and for an edit `start` is from the VAE."""

    def step(self, images: list[Any]) -> None:
        """One step for each of its trajectories, which have one size. It leaves `done` to the caller."""

    def stats(self) -> dict[str, int]: ...
