"""The example that trains a tiny model, served and asked with every default."""

import base64
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.server import serving
from tests.client import Client
from tests.image_pipeline import opened

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    subprocess.run([sys.executable, Path(__file__).parents[2] / "examples" / "train_shapes.py", folder], check=True)
    with serving({"models": {"shapes": {"source": str(folder), "placement": "together"}}}) as server:
        yield Client(server)


@pytest.mark.parametrize("shape", ["circle", "square", "triangle"])
@pytest.mark.parametrize("colour", ["red", "green", "blue", "yellow"])
def test_the_trained_example_draws_what_it_is_asked_for(shapes, colour, shape):
    reply = shapes.openai.images.generate(prompt=f"a {colour} {shape}", extra_body={"seed": 0})
    pixels = np.asarray(opened(base64.b64decode(reply.data[0].b64_json)), float)
    inked = pixels.min(2) < 140
    rows, columns = np.nonzero(inked)
    filled = inked.sum() / ((np.ptp(rows) + 1) * (np.ptp(columns) + 1))
    hues = {"red": (255, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}
    areas = {"circle": np.pi / 4, "square": 1, "triangle": 0.5}
    assert min(hues, key=lambda name: np.linalg.norm(pixels[inked].mean(0) - hues[name])) == colour
    assert min(areas, key=lambda name: abs(areas[name] - filled)) == shape
