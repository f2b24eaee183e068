"""A speech model, as far as it can be built without its weights."""

from dataclasses import replace

import torch

from triptych.preflight.memory import StageMemory, stage_memory, uses_gpu
from triptych.transcription.kind import SpeechModel
from triptych.transcription.whisper.config import WhisperConfig
from triptych.transcription.whisper.network import WhisperDecoder, WhisperEncoder
from triptych.transcription.whisper.vocabulary import Vocabulary


def speech_memory(kind: SpeechModel) -> dict[str, StageMemory]:
    model = kind.model
    config = WhisperConfig.read(model.checkpoint)
    with torch.device("meta"):
        networks = {"encoder": WhisperEncoder(config), "decoder": WhisperDecoder(config)}
    memory = {}
    for stage, network in networks.items():
        settings = model.settings.model_copy(update={"dtype": kind.dtype(stage, uses_gpu(model, stage))})
        memory[stage] = stage_memory(replace(model, settings=settings), stage, list(network.parameters()), False)
    return memory


def speech_gaps(kind: SpeechModel) -> list[str]:
    gaps = ["Chat: it only transcribes."]
    if not Vocabulary(kind.model.checkpoint).is_multilingual:
        gaps.append("Other languages, and translation: it knows only English.")
    return gaps
