"""An M-RoPE family on transformers' tower and processor."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import resize
from transformers import AutoProcessor
from transformers.models.glm4v.video_processing_glm4v import smart_resize as smart_resize_video
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.video_utils import VideoMetadata

from triptych.errors import BadRequest
from triptych.media.video import Frame, Video
from triptych.models.frame_sampling import library_frames
from triptych.models.mrope.base import MRopeFamily, check_aspect, pixel_bounds
from triptych.models.vision import Prepared
from triptych.types import ClipInfo, ClipOptions, Detail, MediaInfo, VideoStep

# ERNIE's processor cannot write a time on less.
_LEAST_SIDE = 10
_RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}


class PatchTower(nn.Module):
    """A piece is a processor's patches, as uint8 [steps, rows, columns, 3, frames, pixels].

    An image has one frame, which stands for all those of a step.
    """

    def __init__(self, visual: nn.Module, processor: Any, frames: int) -> None:
        super().__init__()
        self.visual, self.frames, self.merge = visual, frames, processor.merge_size
        statistics = torch.tensor((processor.image_mean, processor.image_std)) / processor.rescale_factor
        self.statistics = nn.Buffer(statistics[:, :, None, None], persistent=False)

    def forward(self, pieces: list[Tensor]) -> list[Tensor]:
        mean, std = self.statistics
        patches = torch.cat([piece.flatten(0, 2).expand(-1, -1, self.frames, -1) for piece in pieces])
        grids = torch.tensor([piece.shape[:3] for piece in pieces], device=patches.device)
        rows = self.encode(((patches - mean) / std).flatten(1).to(next(self.parameters()).dtype), grids)
        return list(rows.split([piece.shape[1] * piece.shape[2] // self.merge**2 for piece in pieces]))

    def encode(self, patches: Tensor, grids: Tensor) -> Tensor:
        return self.visual(patches, grids).pooler_output


class LibraryFamily(MRopeFamily):
    """A piece of a video is one time step, because no tower here attends across them."""

    tower_class: Any
    # Whether the video processor's bounds on pixels are for all frames together, or for each.
    bounds_whole_video = False

    @cached_property
    def processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def token_side(self) -> int:
        return int(self.processor.image_processor.patch_size * self.processor.image_processor.merge_size)

    @property
    def video_bounds(self) -> tuple[int, int]:
        size = self.processor.video_processor.size
        return size["shortest_edge"], size["longest_edge"]

    def load_preprocessing(self) -> None:
        _ = self.template
        # `_step` caps frames itself. Left unset, this has some processors log a warning.
        self.processor.video_processor.cap_pixels_per_frame = False

    def prepare(self, key: str, image: Image, detail: Detail) -> Prepared:
        check_aspect(image.height, image.width)
        least, most = self._image_bounds(detail)
        out = self.processor.image_processor([image], size={"shortest_edge": least, "longest_edge": most}, **_RAW)
        piece = np.ascontiguousarray(self._piece(out["pixel_values"], out["image_grid_thw"])[..., :1, :])
        rows, columns = self._grid(piece)
        return MediaInfo(key, (rows, columns), rows * columns), [piece]

    def image_tokens(self, width: int, height: int, detail: Detail) -> int:
        check_aspect(height, width)
        height, width = self.resized_image(height, width, *self._image_bounds(detail))
        return height * width // self.token_side**2

    def resized_image(self, height: int, width: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        """The height and width that the image processor gives an image."""
        return smart_resize(height, width, self.token_side, min_pixels, max_pixels)

    def _image_bounds(self, detail: Detail) -> tuple[int, int]:
        size = self.processor.image_processor.size
        return pixel_bounds(size["shortest_edge"], size["longest_edge"], detail, self.token_side**2)

    def prepare_video(
        self, key: str, video: Video, options: ClipOptions, detail: Detail, sound_tokens: int = 0
    ) -> Prepared:
        videos = self.processor.video_processor
        indices = library_frames(videos, video, options.fps or videos.fps or 2, self.most_frames(video, options))
        size = videos.temporal_patch_size
        count = -(-len(indices) // size)
        most_pixels = self.picture_tokens(options, count, sound_tokens) // count * self.token_side**2
        steps, pieces = [], []
        for frames in _in_steps(video.frames(indices), size):
            pieces.append(self._step(frames, max(len(indices), size), most_pixels, detail))
            steps.append(VideoStep(*self._grid(pieces[-1]), self.step_time([frame.seconds for frame in frames])))
        clip = ClipInfo(tuple(steps), size / (len(indices) / video.count * video.rate), video.seconds, sound_tokens)
        return MediaInfo(key, (), count * steps[0].rows * steps[0].columns + sound_tokens, clip=clip), pieces

    def step_time(self, times: list[float]) -> float:
        return times[0]

    def build_encoder(self) -> nn.Module:
        images = self.processor.image_processor
        return PatchTower(self.tower_class(self.config.vision_config), images, images.temporal_patch_size)

    def _step(self, frames: list[Frame], count: int, most_pixels: int, detail: Detail) -> np.ndarray:
        """One step of `count` frames, as the processor would make it from all of them, but within `most_pixels`."""
        videos, (height, width, _) = self.processor.video_processor, frames[0].pixels.shape
        check_aspect(height, width)
        if min(height, width) < _LEAST_SIDE:
            raise BadRequest(f"it is {width} x {height}, and a side needs {_LEAST_SIDE} pixels.", "invalid_video")
        pixels = torch.from_numpy(np.stack([frame.pixels for frame in frames])).permute(0, 3, 1, 2)
        bounded = count if self.bounds_whole_video else 1
        least, most = pixel_bounds(*self.video_bounds, detail, self.token_side**2, bounded)
        most = min(most, most_pixels * bounded)
        options: dict[str, Any] = {"size": {"shortest_edge": min(least, most), "longest_edge": most}}
        if self.bounds_whole_video:
            size = smart_resize_video(count, height, width, len(frames), self.token_side, min(least, most), most)
            pixels, options = resize(pixels, list(size), int(videos.resample)), {"do_resize": False}
        # ERNIE's processor draws each frame's time on it.
        times = VideoMetadata(len(frames), fps=1e6, frames_indices=[round(frame.seconds * 1e6) for frame in frames])
        out = videos(
            [pixels],
            video_metadata=[times],
            do_sample_frames=False,
            input_data_format="channels_first",
            **options,
            **_RAW,
        )
        return self._piece(out["pixel_values_videos"], out["video_grid_thw"])

    def _piece(self, patches: Tensor, grid: Tensor) -> np.ndarray:
        return patches.view(*grid[0].tolist(), 3, -1, self.processor.image_processor.patch_size**2).numpy()

    def _grid(self, piece: np.ndarray) -> tuple[int, int]:
        merge = self.processor.image_processor.merge_size
        return piece.shape[1] // merge, piece.shape[2] // merge


def _in_steps(frames: Iterator[Frame], size: int) -> Iterator[list[Frame]]:
    """The last frame fills up the last step."""
    while step := list(islice(frames, size)):
        yield step + step[-1:] * (size - len(step))
