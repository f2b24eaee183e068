"""A published model's stages in this process, and how many of its greedy tokens a lossy setting keeps."""

import asyncio
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from triptych.chat.encoder import Encoder
from triptych.chat.processor import MediaProcessor
from triptych.engines.choice import open_engine
from triptych.engines.protocol import Engine
from triptych.kinds import resolve_model
from triptych.media.pages.source import PageSource
from triptych.models.family import Family
from triptych.runtime.devices.device import claim
from triptych.settings import Limits, ModelSettings
from triptych.types import ChatOptions, Embeddings, Message, Prompt, SamplingParams, Sizing

TOKENS = 64
_IMAGE_QUESTION = "Describe this image in detail."
_LOCK_FOLDER = Path(tempfile.gettempdir())


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    embeddings: tuple[Embeddings, ...] = ()


def load_family(source: str, **keys: Any) -> Family:
    settings = ModelSettings.model_validate({"source": source, "engine": "native", "dtype": "float32", **keys})
    return Family(resolve_model("model", settings).model)


def load_media(family: Family) -> MediaProcessor:
    return MediaProcessor(family.model, Limits(), PageSource(Limits(), 1))


def load_encoder(family: Family) -> Encoder:
    return Encoder(family, claim("encoder", "auto", 0, _LOCK_FOLDER))


def load_engine(family: Family) -> Engine:
    return open_engine(family, 0, _LOCK_FOLDER, lambda _: None)


async def about_images(family: Family, encoder: Encoder, images: list[bytes], detail: Sizing) -> list[Question]:
    media = load_media(family)
    questions = []
    for data in images:
        info, pieces = media.prepare(family.model.media_source(data, detail))
        prompt = media.prompt([Message("user", (info, _IMAGE_QUESTION))], ChatOptions())
        questions.append(Question(prompt, (await encoder.encode(pieces),)))
    return questions


async def greedy_answers(engine: Engine, questions: list[Question], stops: frozenset[int]) -> list[list[int]]:
    sampling = SamplingParams(TOKENS, stop_token_ids=stops)
    return await asyncio.gather(*(_generate(engine, question, [], sampling) for question in questions))


async def kept_tokens(engine: Engine, questions: list[Question], answers: list[list[int]]) -> int:
    """Continues every prefix of each answer by one token, and counts those that are the answer's own."""
    one = SamplingParams(1)
    kept = 0
    for question, answer in zip(questions, answers, strict=True):
        # The longest prefix goes first, and leaves the others' keys in the prefix cache.
        await _generate(engine, question, answer[:-1], one)
        chosen = await asyncio.gather(*(_generate(engine, question, answer[:end], one) for end in range(len(answer))))
        kept += sum(token == expected for [token], expected in zip(chosen, answer, strict=True))
    return kept


async def _generate(engine: Engine, question: Question, prefix: list[int], sampling: SamplingParams) -> list[int]:
    prompt = replace(question.prompt, token_ids=question.prompt.token_ids + prefix)
    return [
        token async for chunk in engine.generate(prompt, question.embeddings, sampling) for token in chunk.token_ids
    ]
