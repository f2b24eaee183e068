"""The files that go into a transcription, and the subtitles that come out."""

import io

import av
import numpy as np
import pytest

from tests import tiny_whisper
from tests.pictures import noise, saved
from tests.speech import samples, saved_as, speak, story, wav
from triptych.errors import BadRequest
from triptych.settings import Limits
from triptych.transcription.types import Segment, Transcript


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_whisper.write(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def processor(source):
    return tiny_whisper.processor(source)


def read(processor, data):
    return processor.read(np.frombuffer(data, np.uint8))


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp3", "libmp3lame", {}),
        ("ipod", "aac", {}),
        ("wav", "pcm_mulaw", {"rate": 8000, "layout": "mono"}),
        ("wav", "pcm_s24le", {"rate": 96_000}),
        ("flac", "flac", {}),
        ("ogg", "libopus", {"rate": 48_000}),
        # A browser's recorder states no length.
        ("webm", "libopus", {"rate": 48_000, "options": {"live": "1"}}),
        ("mp4", "aac", {"video": True}),
        ("matroska", "flac", {"video": True, "delay": 2.0}),
    ],
)
def test_a_file_gives_its_sound_at_the_time_when_a_player_would(processor, container, codec, options):
    speech = speak(story(1))
    original, expected = read(processor, speech)
    info, spectrogram = read(processor, saved_as(speech, container, codec, **options))
    delay = options.get("delay", 0)
    assert info.duration == pytest.approx(original.duration + delay, abs=0.06)
    # A telephone keeps only the lower bins.
    heard = spectrogram[round(100 * delay) :][:250, :50]
    assert np.corrcoef(heard.ravel(), expected[:250, :50].ravel())[0, 1] > 0.97


def silent_film():
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as file:
        track = file.add_stream("mpeg4", 1, width=64, height=48)
        file.mux([*track.encode(av.VideoFrame(64, 48, "yuv420p")), *track.encode()])
    return buffer.getvalue()


def first_half(data):
    return data[: len(data) // 2]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: saved(noise(0)), "no readable audio"),
        (lambda _: silent_film(), "no audio track"),
        (lambda _: wav(np.zeros(0)), "no sound"),
        (lambda speech: first_half(saved_as(speech, "ipod", "aac")), "cut off"),
        (lambda speech: first_half(saved_as(speech, "webm", "libopus", 48_000)), "cut off after"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(processor, make, cause):
    with pytest.raises(BadRequest, match=cause):
        read(processor, make(speak(story(1))))


def test_a_cut_mp3_gives_what_it_has(processor):
    speech = speak(story(1))
    info, _ = read(processor, first_half(saved_as(speech, "mp3", "libmp3lame")))
    assert info.duration == pytest.approx(len(samples(speech)) / 32_000, abs=0.1)


@pytest.mark.parametrize(("container", "codec"), [("ipod", "aac"), ("mp3", "libmp3lame"), ("wav", "pcm_s16le")])
def test_too_long_a_recording_is_refused_before_it_is_decoded(source, monkeypatch, container, codec):
    data = saved_as(speak(story(1)), container, codec)
    assert read(tiny_whisper.processor(source, Limits(max_audio_seconds=1)), data)[0].duration > 2
    monkeypatch.delattr("triptych.media.audio.decoded")
    with pytest.raises(BadRequest, match="longer than the limit of 1 seconds") as refusal:
        read(tiny_whisper.processor(source, Limits(max_transcription_seconds=1)), data)
    assert refusal.value.code == "audio_too_long"


def transcript(*segments):
    segments = [Segment(start=start, end=end, text=text) for start, end, text in segments]
    return Transcript(text="", language="en", duration=4000, segments=segments)


def test_subtitles_have_their_formats():
    said = transcript((0, 1.5, "One & two."), (1.5, 2, " "), (59.9996, 3723.04, "Three."))
    assert said.srt() == "1\n00:00:00,000 --> 00:00:01,500\nOne & two.\n\n2\n00:01:00,000 --> 01:02:03,040\nThree.\n\n"
    assert said.vtt() == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nOne &amp; two.\n\n00:01:00.000 --> 01:02:03.040\nThree.\n\n"
    )


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_a_player_shows_what_was_said_as_text(name):
    text = "a <i>b</i> &amp; c\n\n9\n00:00:05,000 --> 00:00:06,000\nd"
    said = transcript((1, 2, text), (2, 3, "next"))
    with av.open(io.BytesIO((said.srt() if name == "srt" else said.vtt()).encode())) as file:
        cues = [cue for packet in file.demux() if packet.size for cue in packet.decode()]
    shown = [cue.dialogue.decode().replace("\u2060", "") for cue in cues]
    assert shown == [" ".join(text.split()), "next"]
