"""A tiny Whisper with random weights, in the published layout, and transformers' answers for any Whisper."""

import json
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
)

from tests.speech import RATE, samples
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import Hardware, TaskContext
from triptych.graph.media_stage import MEDIA, MediaStage, MediaThreads
from triptych.kinds import resolve_model
from triptych.settings import Limits, ModelSettings

LANGUAGES = ["en", "zh", "de", "es", "fr"]
_CONTROLS = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm", "startofprev"]
_CONTROLS += ["nocaptions", "notimestamps"]
# The keys of openai/whisper-tiny's config.json, without its token ids.
_PUBLISHED = {
    "activation_dropout": 0.0, "activation_function": "gelu", "architectures": ["WhisperForConditionalGeneration"],
    "attention_dropout": 0.0, "d_model": 384, "decoder_attention_heads": 6, "decoder_ffn_dim": 1536,
    "decoder_layerdrop": 0.0, "decoder_layers": 4, "dropout": 0.0, "encoder_attention_heads": 6,
    "encoder_ffn_dim": 1536, "encoder_layerdrop": 0.0, "encoder_layers": 4, "init_std": 0.02,
    "is_encoder_decoder": True, "max_source_positions": 1500, "max_target_positions": 448, "model_type": "whisper",
    "num_hidden_layers": 4, "num_mel_bins": 80, "scale_embedding": False, "torch_dtype": "float32", "use_cache": True,
}  # fmt: skip
_CUT = {
    "d_model": 32, "decoder_attention_heads": 2, "decoder_ffn_dim": 64, "decoder_layers": 2,
    "encoder_attention_heads": 1, "encoder_ffn_dim": 64, "encoder_layers": 1, "num_hidden_layers": 1,
    "max_target_positions": 40,
}  # fmt: skip


def write(folder: Path, multilingual: bool = True) -> Path:
    """Its text tokens are single bytes. It writes several segments in a window, which depend on the sound."""
    vocabulary = {character: index for index, character in enumerate(sorted(ByteLevel.alphabet()))}
    ids = {name: len(vocabulary) + index for index, name in enumerate(_CONTROLS)}
    tokenizer = WhisperTokenizer(vocab=vocabulary | {"<|endoftext|>": ids["endoftext"]}, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in _CONTROLS[1:]]})
    tokenizer.add_tokens([f"<|{index * 0.02:.2f}|>" for index in range(1501)])
    WhisperProcessor(WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)

    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    tokens["begin_suppress_tokens"] = [vocabulary["Ġ"], ids["endoftext"]]
    # All but letters and spaces, so that its text is readable.
    unreadable = [index for text, index in vocabulary.items() if not (text == "Ġ" or "a" <= text <= "z")]
    tokens["suppress_tokens"] = [*unreadable, *range(ids["startoftranscript"], ids["notimestamps"])]
    config = _PUBLISHED | _CUT | tokens | {"vocab_size": len(tokenizer)}
    model = WhisperForConditionalGeneration(WhisperConfig(**config))
    _randomise(model, vocabulary["Ġ"], ids["endoftext"], ids["notimestamps"] + 1)

    generation = {"alignment_heads": [[0, 1], [1, 0]], "is_multilingual": multilingual, "max_length": 448}
    generation |= {"max_initial_timestamp_index": 50, "no_timestamps_token_id": ids["notimestamps"]}
    generation |= {"prev_sot_token_id": ids["startofprev"], "return_timestamps": False}
    if multilingual:
        generation["forced_decoder_ids"] = [[1, None], [2, ids["transcribe"]]]
        generation["lang_to_id"] = {f"<|{code}|>": ids[code] for code in LANGUAGES}
        generation["task_to_id"] = {task: ids[task] for task in ("transcribe", "translate")}
    model.generation_config = GenerationConfig(**tokens, **generation)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@torch.no_grad()
def _randomise(model, space, end, first_timestamp):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.normal_(0 if name.endswith("bias") else 1, 0.1, generator=generator)
        elif "embed" in name:
            parameter.normal_(0, 1, generator=generator)
        else:
            parameter.normal_(0, 2 * parameter[0].numel() ** -0.5, generator=generator)
    # Otherwise the 1,501 timestamps would crowd out the few letters.
    embeddings = model.model.decoder.embed_tokens.weight
    embeddings[first_timestamp:] *= 0.45
    embeddings[[space, end]] *= 1.3


def processor(source, limits=None):
    return resolve_model("speech", ModelSettings(source=str(source))).load_processor(limits or Limits(), None)


def load(source, limits=None, middleware=(), **settings):
    """The model's task in this process, and its stages."""
    kind = resolve_model("speech", ModelSettings(source=str(source), **settings))
    limits = limits or Limits()
    stages = kind.load_stages(("encoder", "decoder"), Hardware(0, Path(tempfile.gettempdir()))).stages
    backend = LocalBackend({MEDIA: MediaStage(kind.load_processor(limits, None), MediaThreads(2)), **stages})
    [task] = kind.tasks(TaskContext(kind.model, StageClient(backend, *middleware), limits))
    return task, stages


@cache
def _transformers(source):
    return WhisperProcessor.from_pretrained(source), WhisperForConditionalGeneration.from_pretrained(source)


def reference(source, wav, prompt=None, **options):
    """transformers' greedy text, and its segments, each with its `text`."""
    processor, model = _transformers(str(source))
    sound = samples(wav)
    whole = {"truncation": False, "padding": "longest"} if len(sound) > 30 * RATE else {}
    inputs = processor(sound, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
    if prompt:
        options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    output = model.generate(**inputs, return_timestamps=True, return_segments=True, **options)

    def decode(tokens):
        return processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    segments = [segment | {"text": decode(segment["tokens"])} for segment in output["segments"][0]]
    return decode(output["sequences"][0]), [segment for segment in segments if segment["text"]]


def assert_equal(transcript, expected):
    """Our times stop at the recording's end, and transformers' do not."""
    text, segments = expected
    assert transcript.text == text
    assert [segment.text for segment in transcript.segments] == [segment["text"] for segment in segments]
    times = [min(float(segment[key]), transcript.duration) for segment in segments for key in ("start", "end")]
    assert [time for each in transcript.segments for time in (each.start, each.end)] == pytest.approx(times, abs=0.021)
