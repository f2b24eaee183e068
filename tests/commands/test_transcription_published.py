"""whisper-tiny's published weights, in this process."""

import numpy as np
import pytest

from tests import tiny_whisper
from tests.speech import RATE, saved_as, speak, story, wav

SOURCE = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def task():
    return tiny_whisper.load(SOURCE)[0]


async def test_two_windows_and_their_words_equal_transformers(task):
    speech = speak(story(11))
    transcript = await task.transcribe(speech, word_timestamps=True)
    expected = tiny_whisper.reference(SOURCE, speech, return_token_timestamps=True)
    tiny_whisper.assert_equal(transcript, expected)
    assert transcript.duration > 30 and transcript.language == "en" and transcript.text.startswith(story(2))
    assert " ".join(word.word for word in transcript.words) == transcript.text
    # Each word of this text ends with a token, unless the segment's end comes first.
    times = np.concatenate([[*segment["token_timestamps"], segment["end"]] for segment in expected[1]])
    errors = [np.abs(times - word.end).min() for word in transcript.words]
    assert np.mean(np.array(errors) < 0.01) > 0.9


async def test_a_video_in_german_is_detected_and_timed_by_its_picture(task):
    speech = speak("Guten Morgen. Ich habe heute keine Zeit, aber morgen ist das Wetter sehr gut.", "de")
    transcript = await task.transcribe(saved_as(speech, "mp4", "aac", video=True, delay=30))
    assert (transcript.language, transcript.language_name) == ("de", "german")
    assert "Morgen" in transcript.text and transcript.segments[0].start >= 29.9


async def test_faint_noise_has_no_text(task):
    hiss = np.random.default_rng(0).normal(0, 0.003, 5 * RATE)
    assert (await task.transcribe(wav(hiss))).text == ""
