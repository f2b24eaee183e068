"""The audio routes, through the `openai` client and LiteLLM."""

import openai
import pytest

from tests import tiny_whisper
from tests.client import at_once
from tests.manual import examples
from tests.product.conftest import KEY
from tests.speech import saved_as, speak, story


@pytest.fixture(scope="module")
def file():
    return ("talk.wav", speak(story(12)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The same weights as the graph's."""
    return tiny_whisper.write(tmp_path_factory.mktemp("whisper"))


def test_openai_gets_each_format_with_transformers_text(graph, source, file):
    def transcribe(response_format):
        return graph.openai.audio.transcriptions.create(model="speech", file=file, response_format=response_format)

    plain, text, verbose, srt, vtt = at_once(transcribe, ["json", "text", "verbose_json", "srt", "vtt"])
    expected, segments = tiny_whisper.reference(source, file[1])
    assert plain.text == text.removesuffix("\n") == verbose.text == expected
    assert [each.text for each in verbose.segments] == [f" {each['text']}" for each in segments]
    assert plain.usage.seconds == 38 and verbose.words is None
    assert srt.startswith("1\n00:00:0") and vtt.startswith("WEBVTT\n\n00:00:0")
    assert srt.count(" --> ") == vtt.count(" --> ") == len(segments)


def test_openai_gets_words_and_a_translation(graph, source, file):
    options = {"file": file, "prompt": "a name", "response_format": "verbose_json"}
    reply = graph.openai.audio.transcriptions.create(
        model="whisper-1", language="de", timestamp_granularities=["word", "segment"], **options
    )
    openai.types.audio.TranscriptionVerbose.model_validate(reply.to_dict())
    assert (reply.language, reply.text) == (
        "german",
        tiny_whisper.reference(source, file[1], "a name", language="de")[0],
    )
    assert [word.word for word in reply.words] == [word for each in reply.segments for word in each.text.split()]
    translation = graph.openai.audio.translations.create(model="speech", **options)
    expected, _ = tiny_whisper.reference(source, file[1], "a name", task="translate")
    assert (translation.language, translation.text) == ("english", expected)


@pytest.mark.filterwarnings("ignore:.*ReadOnly:UserWarning")
def test_litellm(graph, source, file):
    litellm = pytest.importorskip("litellm", reason="`make test-product` installs the clients")
    reply = litellm.transcription(model="openai/speech", file=file, api_base=f"{graph.server.url}/v1", api_key=KEY)
    assert reply.text == tiny_whisper.reference(source, file[1])[0]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"file": b"not a sound"}, "file", "no readable audio"),
        ({"file": None}, "file", "upload a sound"),
        ({"model": "vision"}, "model", "does not transcribe"),
        ({"language": "klingon"}, "language", "It knows de, en"),
        ({"temperature": "2"}, "temperature", "less than or equal to 1"),
        ({"response_format": "diarized_json"}, "response_format", "verbose_json"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities", "verbose_json"),
        ({"stream": "true"}, "stream", "not supported"),
    ],
)
def test_refusals_name_the_part_and_the_cause(graph, file, fields, param, cause):
    form = {"model": "speech", "file": file[1]} | fields
    parts = {key: ("a.wav" if key == "file" else None, value) for key, value in form.items() if value}
    response = graph.http.post("/v1/audio/transcriptions", files=parts)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and cause in error["message"]


def test_the_manuals_program_runs(graph, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "talk.mp3").write_bytes(saved_as(speak(story(2)), "mp3", "libmp3lame"))
    (code,) = examples("python", "transcription")
    exec(code.replace("http://127.0.0.1:8000", graph.server.url).replace('"unused"', repr(KEY)), {})
    assert len(capsys.readouterr().out.splitlines()) > 1
