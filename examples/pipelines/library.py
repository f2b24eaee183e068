"""Turns documents into chunks and vectors, and answers a question from them. See docs/example-library.md."""

import json
from functools import lru_cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from triptych import BadRequest, File, Models

# all-MiniLM-L6-v2 reads 256 tokens, and a chunk's headings take some of them.
CHUNK_TOKENS = 160
# The reranker is slower and more exact than the vectors, so it reads only this many of the nearest passages.
CANDIDATES = 20


class Passage(BaseModel):
    document: str
    headings: list[str]
    pages: list[int]
    text: str

    @property
    def with_headings(self) -> str:
        return "\n".join([*self.headings, self.text])


class IndexedPassage(Passage):
    vector: list[float]


class Answer(BaseModel):
    answer: str
    citations: list[Passage]


async def index(models: Models, file: File) -> list[IndexedPassage]:
    """A document's chunks, each with its vector. Pages count from 1."""
    document = await models["parse"].parse(file, chunk_tokens=CHUNK_TOKENS)
    passages = [
        Passage(document=file.name, headings=chunk.headings, pages=[page + 1 for page in chunk.pages], text=chunk.text)
        for chunk in document.chunks
    ]
    vectors = await models["embed"].embed([passage.with_headings for passage in passages])
    return [IndexedPassage(**dict(passage), vector=vector) for passage, vector in zip(passages, vectors, strict=True)]


async def ask(models: Models, question: str, passages: int = Field(2, ge=1, le=CANDIDATES)) -> Answer:
    """Answers from the indexed documents, and cites the passages that the model was given."""
    [vector] = await models["embed"].embed([question])
    nearest = await models["search"](vector)
    scores = await models["rerank"].rerank(question, [passage.with_headings for passage in nearest])
    best = [nearest[place] for place in np.argsort(scores, kind="stable")[::-1][:passages]]
    sources = "\n\n".join(passage.text for passage in best)
    prompt = f"{sources}\n\nAnswer in one sentence, from the text above. {question}"
    return Answer(answer=await models["chat"].chat(prompt, max_tokens=80, temperature=0), citations=best)


class Search:
    """A stage that holds the index in memory, and finds the nearest passages for a batch of questions at once."""

    def __init__(self, index_file: str) -> None:
        self._file = Path(__file__).parent / index_file

    def __call__(self, questions: list[list[float]]) -> list[list[Passage]]:
        if not self._file.exists():
            raise BadRequest(f"there is no index yet. `triptych run index` writes {self._file.name}.")
        passages, vectors = read_index(self._file, self._file.stat().st_mtime_ns)
        similarity = np.array(questions) @ vectors.T
        return [[passages[place] for place in np.argsort(-row, kind="stable")[:CANDIDATES]] for row in similarity]


@lru_cache(maxsize=1)
def read_index(file: Path, modified: int) -> tuple[list[Passage], np.ndarray]:
    """With `modified` among the arguments, a newer index is read again."""
    with file.open(encoding="utf-8") as lines:
        entries = [entry for line in lines for entry in json.loads(line)["result"] or ()]
    if not entries:
        raise BadRequest("the index has no passages.")
    return [Passage(**entry) for entry in entries], np.array([entry["vector"] for entry in entries], np.float32)
