"""whisper-tiny's published weights, in this process."""

import numpy as np
import pytest
from transformers import WhisperTokenizer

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
    tokenizer = WhisperTokenizer.from_pretrained(SOURCE)
    ends = []
    for segment in expected[1]:
        for token, end in zip(segment["tokens"], segment["token_timestamps"].tolist(), strict=True):
            piece = tokenizer.decode([token])
            if piece.startswith(" "):
                ends.append(end)
            elif piece.isalnum():
                ends[-1] = end
    assert [word.end for word in transcript.words] == pytest.approx(ends, abs=0.021)


async def test_a_video_in_german_is_detected_and_timed_by_its_picture(task):
    speech = speak("Guten Morgen. Ich habe heute keine Zeit, aber morgen ist das Wetter sehr gut.", "de")
    transcript = await task.transcribe(saved_as(speech, "mp4", "aac", video=True, delay=30))
    assert (transcript.language, transcript.language_name) == ("de", "german")
    assert "Morgen" in transcript.text and transcript.segments[0].start >= 29.9


async def test_mains_hum_has_no_text(task):
    hum = 0.05 * np.sin(2 * np.pi * 50 * np.arange(9 * RATE) / RATE)
    assert (await task.transcribe(wav(hum))).text == ""
