"""PP-DocLayoutV3, run by transformers."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, PPDocLayoutV3ForObjectDetection, PPDocLayoutV3ImageProcessor

from triptych.documents.layer.geometry import Rect
from triptych.documents.layout_model.regions import CLASSES, Detection
from triptych.errors import LoadError
from triptych.runtime.devices.device import Device

# Both vendors that use the model have this threshold.
_MIN_SCORE = 0.3
_NAMES = list(CLASSES)


class LayoutNetwork:
    def __init__(self, folder: Path, device: Device, has_random_weights: bool = False) -> None:
        self._device = device
        try:
            self._processor = PPDocLayoutV3ImageProcessor.from_pretrained(folder)
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if config.num_labels != len(CLASSES):
                raise LoadError(f"the layout model has {config.num_labels} classes, and must have {len(CLASSES)}")
            model = PPDocLayoutV3ForObjectDetection(config) if has_random_weights else _with_weights(folder)
        except (OSError, SafetensorError) as error:
            raise LoadError(f"cannot read the layout model in {folder}: {error}") from error
        self._model = model.to(device.torch, device.dtype).eval()

    def preprocess(self, page: Image.Image) -> Tensor:
        """[3, height, width], of one size for every page."""
        return self._processor(images=[page], return_tensors="pt")["pixel_values"][0]

    @torch.inference_mode()
    def detect(self, pixels: list[Tensor], sizes: list[tuple[int, int]]) -> list[list[Detection]]:
        """Each page's detections, in reading order. `sizes` are the pages' widths and heights."""
        output = self._model(pixel_values=torch.stack(pixels).to(self._device.torch, self._device.dtype))
        tensors = (tensor.float().cpu() for tensor in (output.logits, output.pred_boxes, output.order_logits))
        return [_detections(*page) for page in zip(*tensors, sizes, strict=True)]


def _with_weights(folder: Path) -> PPDocLayoutV3ForObjectDetection:
    # transformers' annotation leaves the report out.
    loaded: Any = PPDocLayoutV3ForObjectDetection.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True
    )
    model, report = loaded
    # Only training reads the denoising embedding.
    if missing := sorted(name for name in report["missing_keys"] if "denoising" not in name):
        raise LoadError(f"the layout model lacks {len(missing)} tensors, such as {missing[0]}")
    return model


def _detections(logits: Tensor, boxes: Tensor, order_logits: Tensor, size: tuple[int, int]) -> list[Detection]:
    """transformers' own post-processing also traces outlines, for which it needs OpenCV.

    `logits` is [queries, classes], and `boxes` has each query's centre and size. Above its diagonal, `order_logits`
    says whether the row's query is read before the column's.
    """
    queries, classes = logits.shape
    precedes = order_logits.sigmoid()
    predecessors = precedes.triu(1).sum(0) + (1 - precedes).triu(1).sum(1)
    ranks = predecessors.argsort().argsort().tolist()
    centres, sides = boxes.split(2, -1)
    corners = (torch.cat([centres - sides / 2, centres + sides / 2], -1) * torch.tensor(size * 2)).tolist()
    scores, indices = logits.sigmoid().flatten().topk(queries)
    found = [(*divmod(index, classes), score) for index, score in zip(indices.tolist(), scores.tolist(), strict=True)]
    found.sort(key=lambda each: ranks[each[0]])
    return [
        Detection(_NAMES[name], score, Rect(*corners[query])) for query, name, score in found if score >= _MIN_SCORE
    ]
