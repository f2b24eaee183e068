"""A tiny Whisper in this process: against transformers, in batches, and through faults."""

import asyncio
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor

from tests import tiny_whisper
from tests.pictures import data_url
from tests.speech import RATE, samples, silence, speak, story, wav
from triptych.errors import BadRequest, Interrupted, LoadError, Unavailable
from triptych.graph.retry import Retry
from triptych.kinds import resolve_model
from triptych.preflight.report import inspect_model
from triptych.settings import ModelSettings
from triptych.transcription.calls import DecodeWindow, EncodeWindow
from triptych.transcription.types import TranscribeOptions, Window
from triptych.transcription.whisper.segments import read_window
from triptych.transcription.whisper.sequence import Sequence


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_whisper.write(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def task(source):
    return tiny_whisper.load(source)[0]


@pytest.fixture(scope="module")
def processor(source):
    return tiny_whisper.processor(source)


def timed_text(transcript):
    return [(segment.start, segment.end, segment.text) for segment in transcript.segments]


async def windows(processor, encoder, count):
    """The decoder's arguments for different windows, with prefixes of different lengths."""
    info, spectrogram = processor.read(np.frombuffer(speak(story(12)), np.uint8))
    seeks = [300 * number for number in range(count)]
    embeddings = await asyncio.gather(*(encoder.encode(spectrogram, seek) for seek in seeks))
    options = [TranscribeOptions(prompt="ab" * number, word_timestamps=True) for number in range(count)]
    return [
        (each, Window(seek, 3000, info.duration), processor.params(option))
        for each, seek, option in zip(embeddings, seeks, options, strict=True)
    ]


async def test_five_minutes_equal_transformers(source, task):
    speech = speak(story(96))
    transcript = await task.transcribe(speech)
    assert transcript.duration > 300 and len(transcript.segments) > 20
    tiny_whisper.assert_equal(transcript, tiny_whisper.reference(source, speech))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"language": "de-AT", "prompt": "a name"}, {"language": "de", "prompt": "a name"}),
        ({"language": "French", "translate": True}, {"language": "fr", "task": "translate"}),
    ],
)
async def test_options_equal_transformers(source, task, ours, theirs):
    speech = speak(story(12))
    transcript = await task.transcribe(data_url(speech), **ours)
    assert transcript.language == theirs["language"]
    tiny_whisper.assert_equal(transcript, tiny_whisper.reference(source, speech, **theirs))


async def test_an_english_only_model_equals_transformers_and_refuses_other_languages(tmp_path):
    task, _ = tiny_whisper.load(tiny_whisper.write(tmp_path, multilingual=False))
    speech = speak(story(12))
    tiny_whisper.assert_equal(await task.transcribe(speech, language="en"), tiny_whisper.reference(tmp_path, speech))
    for options, cause in (({"language": "de"}, "It knows en"), ({"translate": True}, "only English")):
        with pytest.raises(BadRequest, match=cause):
            await task.transcribe(speech, **options)


@pytest.mark.parametrize("sentences", [1, 24])
def test_the_spectrogram_equals_transformers(processor, sentences):
    speech = speak(story(sentences))
    padding = "longest" if sentences > 1 else "max_length"
    inputs = WhisperFeatureExtractor()(samples(speech), sampling_rate=RATE, truncation=False, padding=padding)
    _, spectrogram = processor.read(np.frombuffer(speech, np.uint8))
    np.testing.assert_allclose(spectrogram.T, inputs.input_features[0], atol=1e-4)


async def test_windows_join_and_leave_a_batch_without_changing_each_other(source, processor):
    _, stages = tiny_whisper.load(source, decoder={"max_running": 3})
    decoder = stages["decoder"]
    inputs = await windows(processor, stages["encoder"], 5)
    assert stages["encoder"].stats()["batches"] == 2
    together = await asyncio.gather(*(decoder.decode(*each) for each in inputs))
    assert decoder.stats()["generated"] > 2 * decoder.stats()["steps"]
    alone = [await decoder.decode(*each) for each in inputs]
    assert [(timed_text(each), each.words) for each in together] == [(timed_text(each), each.words) for each in alone]
    assert len({each.text for each in alone}) == 5


async def test_a_cancelled_window_leaves_after_its_step(source, processor):
    _, stages = tiny_whisper.load(source, decoder={"max_running": 1})
    decoder = stages["decoder"]
    first, second, third = await windows(processor, stages["encoder"], 3)
    expected = await decoder.decode(*third)
    steps = decoder.stats()["steps"]
    running, waiting, kept = (asyncio.create_task(decoder.decode(*each)) for each in (first, second, third))
    # The window has its place, and its first work has gone to the device, once one of the three is no longer queued.
    while decoder.stats()["queued"] != 2:  # noqa: ASYNC110
        await asyncio.sleep(0)
    running.cancel()
    waiting.cancel()
    assert (await kept).text == expected.text
    stats = decoder.stats()
    assert (stats["windows"], stats["running"], stats["queued"]) == (3, 0, 0) and stats["steps"] <= 2 * steps + 1


async def test_a_replicas_death_costs_one_window(source, task):
    calls = []

    async def dies_once_in_each_stage(send, call):
        calls.append(type(call))
        if calls.count(type(call)) == 2:
            raise Interrupted("It died.")
        async for reply in send(call):
            yield reply

    speech = speak(story(12))
    expected = await task.transcribe(speech)
    retried, _ = tiny_whisper.load(source, middleware=(Retry(2, lambda *_: None), dies_once_in_each_stage))
    assert await retried.transcribe(speech) == expected
    count = len({segment.seek for segment in expected.segments})
    assert calls.count(EncodeWindow) == calls.count(DecodeWindow) == count + 1


async def test_a_bad_window_fails_alone_and_a_broken_stage_says_so(source, processor):
    _, stages = tiny_whisper.load(source)
    encoder, decoder = stages.values()
    [(embeddings, window, params)] = await windows(processor, encoder, 1)
    bad = replace(params, prompt_tokens=[10**6])
    good, failed = await asyncio.gather(
        decoder.decode(embeddings, window, params), decoder.decode(embeddings, window, bad), return_exceptions=True
    )
    assert good.text and type(failed) is Unavailable
    decoder.check_health()

    decoder._runner._network.layer_norm = encoder._network.layer_norm = torch.nn.LayerNorm(1)
    for stage, work in (
        (decoder, decoder.decode(embeddings, window, params)),
        (encoder, windows(processor, encoder, 1)),
    ):
        with pytest.raises(Interrupted):
            await work
        with pytest.raises(Interrupted):
            stage.check_health()


async def test_silence_has_no_text_and_keeps_its_time(task):
    quiet = await task.transcribe(wav(silence(40)))
    assert (quiet.text, quiet.segments, quiet.language, quiet.duration) == ("", [], None, 40)
    late = await task.transcribe(wav(np.concatenate([silence(61), samples(speak(story(1)))])))
    assert late.text and late.segments[0].start >= 60


async def test_a_temperature_samples(task):
    speech = speak(story(1))
    torch.manual_seed(0)
    assert len({(await task.transcribe(speech, temperature=1)).text for _ in range(3)}) > 1
    with pytest.raises(BadRequest, match="from 0 to 1"):
        await task.transcribe(speech, temperature=float("nan"))


def test_a_prompt_stays_text_and_keeps_its_end(processor):
    vocabulary = processor._vocabulary
    for prompt in ("<|en|><|0.00|>", "<|endoftext|>", "\ud800"):
        assert max(processor.params(TranscribeOptions(prompt=prompt)).prompt_tokens) < vocabulary.end
    tokens = processor.params(TranscribeOptions(prompt="a" * 500 + " the end")).prompt_tokens
    assert len(tokens) == 19 and vocabulary.decode(tokens).endswith("a the end")


@pytest.mark.parametrize(
    ("language", "text", "words"),
    [
        ("fr", " Un café, merci.", [("Un", 2, 3), ("café,", 4, 9), ("merci.", 11, 16)]),
        ("zh", "你好。再见", [("你", 2, 3), ("好。", 3, 6), ("再", 9, 12), ("见", 12, 15)]),
    ],
)
def test_words_are_whole_characters_and_end_before_their_punctuation(processor, language, text, words):
    vocabulary = processor._vocabulary
    params = processor.params(TranscribeOptions(language))
    output = [vocabulary.first_timestamp, *vocabulary.encode(text), vocabulary.first_timestamp + 1000]
    sequence = Sequence(None, Window(0, 3000, 30), params, params.language, output=output, logprobs=[-2.0])
    # Each byte takes a second, and a segment's first word is cut to one.
    token_ends = [50 * index for index in range(len(output))]
    assert [(word.word, word.start, word.end) for word in read_window(sequence, vocabulary, token_ends).words] == words
    assert read_window(replace(sequence, no_speech_prob=0.9), vocabulary, token_ends).segments == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"engine": "vllm"}, "leave out engine"), ({"decoder": {"kv_cache_tokens": 64}}, "no use for decoder.kv_cache")],
)
def test_settings_without_a_use_are_refused(source, settings, cause):
    with pytest.raises(LoadError, match=cause):
        resolve_model("speech", ModelSettings(source=str(source), **settings))


def test_check_counts_each_stages_weights_and_finds_a_missing_tokenizer(source, tmp_path):
    report = inspect_model("speech", ModelSettings(source=str(source)))
    assert report.faults == [] and report.stages.keys() == {"encoder", "decoder"}
    file = (source / "model.safetensors").read_bytes()
    header = int.from_bytes(file[:8], "little")
    assert sum(stage.weight_bytes for stage in report.stages.values()) == len(file) - 8 - header
    shutil.copy(source / "config.json", tmp_path)
    [fault] = inspect_model("speech", ModelSettings(source=str(tmp_path))).faults
    assert "tokenizer" in fault
