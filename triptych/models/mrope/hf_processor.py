"""An M-RoPE processor that leaves resizing and cutting into patches to transformers' own processor."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.v2.functional import resize
from transformers import AutoProcessor
from transformers.models.glm4v.video_processing_glm4v import smart_resize as smart_resize_video
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.video_utils import VideoMetadata

from triptych.errors import BadRequest
from triptych.media.video import Frame, Video
from triptych.models.frame_sampling import sample_frames
from triptych.models.mrope.processor import MRopeProcessor, pixel_bounds
from triptych.models.multimodal import Prepared, check_aspect_ratio
from triptych.types import ClipInfo, ClipOptions, MediaInfo, Sizing, VideoStep

# ERNIE's processor cannot write a timestamp on a smaller frame.
_MIN_FRAME_SIDE = 10
# The encoder normalises the pixels, so that they travel as uint8.
_KEEP_UINT8 = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}


class HfMRopeProcessor(MRopeProcessor):
    """Each time step of a video is a piece, because none of these vision models attends across steps."""

    # Whether the video processor's bounds on pixels are for all frames together, or for each frame.
    bounds_whole_video = False

    @cached_property
    def hf_processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def image_processor(self) -> Any:
        return self.hf_processor.image_processor

    @property
    def token_side(self) -> int:
        """A token covers a square of pixels with this side."""
        return int(self.image_processor.patch_size * self.image_processor.merge_size)

    @property
    def video_bounds(self) -> tuple[int, int]:
        size = self.hf_processor.video_processor.size
        return size["shortest_edge"], size["longest_edge"]

    def load_preprocessing(self) -> None:
        _ = self.template
        # `_prepare_step` caps frames itself. Some processors log a warning if this is left unset.
        self.hf_processor.video_processor.cap_pixels_per_frame = False

    def prepare(self, key: str, image: Image, detail: Sizing) -> Prepared:
        check_aspect_ratio(image.height, image.width)
        min_pixels, max_pixels = self._image_bounds(detail)
        size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
        output = self.image_processor([image], size=size, **_KEEP_UINT8)
        patches = self._as_piece(output["pixel_values"], output["image_grid_thw"])
        # The processor repeats the image for each frame of a step. One copy is enough until the encoder.
        piece = np.ascontiguousarray(patches[..., :1, :])
        rows, columns = self._token_grid(piece)
        return MediaInfo(key, (rows, columns), rows * columns), [piece]

    def image_tokens(self, width: int, height: int, detail: Sizing) -> int:
        width, height = self.resized_size(width, height, detail)
        return height * width // self.token_side**2

    def resized_size(self, width: int, height: int, detail: Sizing) -> tuple[int, int]:
        check_aspect_ratio(height, width)
        height, width = self.resized_image(height, width, *self._image_bounds(detail))
        return width, height

    def resized_image(self, height: int, width: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        """The height and width that the image processor gives an image."""
        return smart_resize(height, width, self.token_side, min_pixels, max_pixels)

    def _image_bounds(self, detail: Sizing) -> tuple[int, int]:
        size = self.image_processor.size
        return self.image_bounds(size["shortest_edge"], size["longest_edge"], detail, self.token_side**2)

    def prepare_video(
        self, key: str, video: Video, options: ClipOptions, detail: Sizing, sound_tokens: int = 0
    ) -> Prepared:
        video_processor = self.hf_processor.video_processor
        fps = options.fps or video_processor.fps or 2
        indices = sample_frames(video_processor, video, fps, self.max_frames(video, options))
        frames_per_step = video_processor.temporal_patch_size
        step_count = -(-len(indices) // frames_per_step)
        frame_pixels = self.frame_token_budget(options, step_count, sound_tokens) // step_count * self.token_side**2
        steps = []
        pieces = []
        for frames in _in_steps(video.frames(indices), frames_per_step):
            piece = self._prepare_step(frames, max(len(indices), frames_per_step), frame_pixels, detail)
            pieces.append(piece)
            steps.append(VideoStep(*self._token_grid(piece), self.step_time([frame.seconds for frame in frames])))
        sampled_fps = len(indices) / video.count * video.rate
        clip = ClipInfo(tuple(steps), frames_per_step / sampled_fps, video.seconds, sound_tokens)
        return MediaInfo(key, (), step_count * steps[0].rows * steps[0].columns + sound_tokens, clip=clip), pieces

    def step_time(self, frame_times: list[float]) -> float:
        return frame_times[0]

    def _prepare_step(self, frames: list[Frame], total_frames: int, frame_pixels: int, detail: Sizing) -> np.ndarray:
        """Sizes one step as transformers would in a video of `total_frames`, but with at most `frame_pixels`."""
        video_processor = self.hf_processor.video_processor
        height, width, _ = frames[0].pixels.shape
        check_aspect_ratio(height, width)
        if min(height, width) < _MIN_FRAME_SIDE:
            raise BadRequest(f"it is {width} x {height}, and a side needs {_MIN_FRAME_SIDE} pixels.", "invalid_video")
        pixels = torch.from_numpy(np.stack([frame.pixels for frame in frames])).permute(0, 3, 1, 2)
        bounded_frames = total_frames if self.bounds_whole_video else 1
        min_pixels, max_pixels = pixel_bounds(*self.video_bounds, detail, self.token_side**2, bounded_frames)
        max_pixels = min(max_pixels, frame_pixels * bounded_frames)
        min_pixels = min(min_pixels, max_pixels)
        sizing: dict[str, Any]
        if self.bounds_whole_video:
            size = smart_resize_video(total_frames, height, width, len(frames), self.token_side, min_pixels, max_pixels)
            pixels = resize(pixels, list(size), int(video_processor.resample))
            sizing = {"do_resize": False}
        else:
            sizing = {"size": {"shortest_edge": min_pixels, "longest_edge": max_pixels}}
        # ERNIE's processor writes a timestamp on each frame. At this rate, a frame's index is its time in microseconds.
        times = VideoMetadata(len(frames), fps=1e6, frames_indices=[round(frame.seconds * 1e6) for frame in frames])
        output = video_processor(
            [pixels],
            video_metadata=[times],
            do_sample_frames=False,
            input_data_format="channels_first",
            **sizing,
            **_KEEP_UINT8,
        )
        return self._as_piece(output["pixel_values_videos"], output["video_grid_thw"])

    def _as_piece(self, patches: Tensor, grid_thw: Tensor) -> np.ndarray:
        return patches.view(*grid_thw[0].tolist(), 3, -1, self.image_processor.patch_size**2).numpy()

    def _token_grid(self, piece: np.ndarray) -> tuple[int, int]:
        merge_size = self.image_processor.merge_size
        return piece.shape[1] // merge_size, piece.shape[2] // merge_size


def _in_steps(frames: Iterator[Frame], frames_per_step: int) -> Iterator[list[Frame]]:
    """Groups frames into time steps. The last frame is repeated to fill the last step."""
    while step := list(islice(frames, frames_per_step)):
        yield step + step[-1:] * (frames_per_step - len(step))
