"""Video and audio parts over HTTP."""

import openai
import pytest

from tests.client import at_once
from tests.clips import Clip, scenes, tones, write
from tests.pictures import data_url

FRAMES = scenes(0, 48)


def test_a_video_is_encoded_once_for_each_way_of_sampling_it(graph):
    before, clip = graph.stage("media")["decoded"], Clip(FRAMES)
    url = {"url": data_url(clip.data)}
    bodies = [url, url["url"], url, url | {"fps": 0.5}, url | {"max_frames": 2}]
    replies = at_once(lambda body: _post(graph, {"type": "video_url", "video_url": body}), bodies)
    first, bare, again, half, two = [reply.json()["usage"]["prompt_tokens"] for reply in replies]
    assert first == bare == again > half > two
    assert graph.stage("media")["decoded"] == before + 3


def _post(graph, part, model="vision"):
    return graph.post(model=model, messages=[{"role": "user", "content": [part]}], max_tokens=2)


@pytest.mark.parametrize(
    ("model", "video", "cause"),
    [
        ("vision", {"url": data_url(b"no video")}, "no readable video"),
        ("vision", {"url": data_url(write(FRAMES)[:2000])}, "cut off"),
        ("vision", {"url": data_url(write(FRAMES[:2], times=[0, 4000]))}, "limit of 3600 seconds"),
        ("vision", {"url": "data:,", "max_frames": 769}, "limit of 768"),
        ("vision", {"url": "data:,", "fps": 0}, "fps"),
        ("vision", {"url": "data:,", "use_audio": True}, "not audio"),
        ("joined", {"url": "data:,"}, "reads only text and image, not video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_video_is_refused_by_its_place(graph, model, video, cause):
    reply = _post(graph, {"type": "video_url", "video_url": video}, model)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"].startswith("messages[0].content[0]")


def test_a_deaf_model_refuses_audio_and_answers_a_video_from_its_frames(graph):
    with pytest.raises(openai.BadRequestError, match="not audio"):
        graph.ask("vision", [("user", [Clip(None, tones(0, 1))])])
    silent, loud = (graph.ask("vision", [("user", [Clip(FRAMES, sound)])]) for sound in (None, tones(0, 6)))
    assert silent.choices[0].message.content == loud.choices[0].message.content
