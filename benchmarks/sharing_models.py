"""The models of `gpu_sharing`, and the one request that each of them gets."""

import hashlib
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pybase64

from benchmarks import image_models, parse_model, pdfs, qwen_models
from benchmarks.client import image_part, new_images

ANSWER_TOKENS = 64
PICTURE = image_part(new_images(np.random.default_rng(0), 1, (256, 256))[0], "auto")
_TINY_TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 512}
_TINY_VISION = {"depth": 3, "deepstack_visual_indexes": [0], "hidden_size": 64, "out_hidden_size": 32}


def write_models(root: Path, tiny: bool) -> dict[str, dict[str, Any]]:
    folders = {name: root / name for name in ("stock", "small", "parse", "image")}
    for folder in folders.values():
        folder.mkdir()
    for name, config in (("stock", qwen_models.QWEN3_VL_8B), ("small", qwen_models.QWEN3_VL_2B)):
        if tiny:
            config = config | {"text_config": config["text_config"] | _TINY_TEXT}
            config["vision_config"] = config["vision_config"] | _TINY_VISION
        qwen_models.write_config(folders[name], config)
    write_parser = parse_model.write_tiny_config if tiny else parse_model.write_config
    write_parser(folders["parse"])
    image_models.write_config(folders["image"], "klein", tiny)
    common = {"weights": "random", "placement": "together"}
    models = {name: {"source": str(folder), **common} for name, folder in folders.items()}
    for name in ("stock", "small", "parse"):
        models[name] |= {"engine": "native", "decoder": {"drafters": []}}
    models["image"]["diffusion"] = {"num_inference_steps": 4, "guidance_scale": 1}
    return models


def answer(url: str, model: str, tiny: bool) -> str:
    """The same request each time. A failure raises."""
    if model == "image":
        route = "images/generations"
        body: dict[str, Any] = {"prompt": "A lighthouse", "seed": 1, "size": "64x64" if tiny else "1024x1024"}
    elif model == "parse":
        route = "ocr"
        page = pybase64.b64encode(pdfs.pdf([pdfs.text(pdfs.prose(0))])).decode()
        body = {"document": {"document_url": f"data:application/pdf;base64,{page}"}, "mode": "model"}
        body["max_tokens"] = ANSWER_TOKENS
    else:
        route = "chat/completions"
        body = {"messages": [{"role": "user", "content": [PICTURE]}], "temperature": 0, "ignore_eos": True}
        body["max_tokens"] = ANSWER_TOKENS
    reply = httpx.post(f"{url}/v1/{route}", json=body | {"model": model}, timeout=600, trust_env=False)
    result = reply.raise_for_status().json()
    if model == "image":
        return hashlib.sha256(result["data"][0]["b64_json"].encode()).hexdigest()
    return str(result["pages"][0]["markdown"] if model == "parse" else result["choices"][0]["message"]["content"])
