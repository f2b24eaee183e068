"""Drafts from a page's text layer, and from the output so far.

The words come from the layer. It is matched by letters, without spaces, so line breaks and tokenisation do not matter.
The markup between the words comes from earlier in the output, matched with all numbers taken as equal.
"""

import re
import unicodedata
from functools import cache
from weakref import WeakKeyDictionary

from tokenizers import Tokenizer
from torch import Tensor

from triptych.engines.native.drafts.drafter import AcceptanceRates
from triptych.engines.native.request import Request
from triptych.types import DraftHint

_MAX_DRAFT_TOKENS = 15

_TAGS_AND_SPACE = re.compile(r"<[^<>\s]*>?|\s")
_ENDS_IN_TAG = re.compile(r"(<[^<>\s]*>?|>\s+)$")
_NUMBER = "\U0010ffff"
# A guess has a kind, whose acceptance rate is tracked for each page, and a prior for that rate.
Kind = tuple[str, float]


class TextDrafter:
    taps: tuple[int, ...] = ()

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self._tokenizer = tokenizer
        self._size = vocabulary_size
        self._pages: WeakKeyDictionary[Request, _Page] = WeakKeyDictionary()
        self._symbol = cache(self._symbol_of)

    def propose(self, requests: list[Request], hidden: Tensor, rows: list[int], min_chance: float) -> list[list[int]]:
        return [self._draft(r, r.prompt.hint, min_chance) if r.prompt.hint else [] for r in requests]

    def _draft(self, request: Request, hint: DraftHint, min_chance: float) -> list[int]:
        if request not in self._pages:
            self._pages[request] = _Page(hint)
        page = self._pages[request]
        output = request.tokens[request.prompt_length :]
        new = output[len(page.history) :]
        page.learn(new)
        page.history += "".join(map(self._symbol, new))
        tail = self._tokenizer.decode(output[-48:], skip_special_tokens=False)
        guesses = (self._from_layer(page, tail), self._from_history(page, output))
        return page.choose([guess for guess in guesses if guess], min_chance)

    def _from_layer(self, page: "_Page", tail: str) -> list[tuple[int, Kind]]:
        opens = page.opens.search(tail[-80:])
        if not page.letters or (not opens and _ENDS_IN_TAG.search(tail[-80:])):
            return []
        matched = page.locate(_TAGS_AND_SPACE.sub("", unicodedata.normalize("NFKC", tail)))
        start = page.letter_offsets[page.cursor - 1] + 1 if page.cursor else 0
        text = page.text[start : start + 6 * _MAX_DRAFT_TOKENS]
        if opens or tail[-1:].isspace():
            text = text.lstrip()
        if opens and not tail.endswith(">"):
            text = ">" + text
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids[:_MAX_DRAFT_TOKENS]
        tokens = [token for token in ids if token < self._size]
        first: Kind
        if opens:
            first = ("opening", 0.7)
        elif matched > 6:
            first = (f"layer {matched}", 0.9)
        else:
            first = (f"layer {matched}", 0.4 if matched else 0.1)
        # A table's cell is short, and the layer does not show where it ends.
        rest: Kind = (f"after {opens[0][:4]}", 0.85) if opens else ("layer", 0.9)
        return list(zip(tokens, [first, *[rest] * _MAX_DRAFT_TOKENS], strict=False))

    def _from_history(self, page: "_Page", output: list[int]) -> list[tuple[int, Kind]]:
        history = page.history
        for length in (16, 8, 4, 2, 1):
            at = history.rfind(history[-length:], 0, -1) if length < len(history) else -1
            if at >= 0:
                break
        else:
            return []
        guess: list[tuple[int, Kind]] = []
        context = history[-2:]
        for index in range(at + length, min(at + length + _MAX_DRAFT_TOKENS, len(history))):
            symbol = history[index]
            run = min(length + len(guess), 8)
            # Markup recurs, so each piece of it has its own score. Words are scored by the match's length.
            if symbol != _NUMBER and history.count(context + symbol) > 2:
                kind: Kind = (context + symbol, 0.8)
            elif symbol == _NUMBER:
                kind = ("number", 0.4)
            else:
                kind = (f"history {run}", min(0.1 + 0.08 * run, 0.6))
            guess.append((output[index], kind))
            context = context[1:] + symbol
        return guess

    def _symbol_of(self, token: int) -> str:
        """One character stands for each token, so that `str.rfind` can search the output. Numbers share one."""
        text = self._tokenizer.decode([token], skip_special_tokens=False)
        return _NUMBER if re.fullmatch(r"\d+|<[xy]_[\d.]+>", text) else chr(token)


class _Page:
    def __init__(self, hint: DraftHint) -> None:
        # PDFium marks a word that a line break has split.
        self.text = " ".join(re.sub(r"[\x02\ufffe]\s*", "", unicodedata.normalize("NFKC", hint.text)).split())
        self.letter_offsets = [index for index, letter in enumerate(self.text) if letter != " "]
        self.letters = self.text.replace(" ", "")
        self.cursor = 0
        self.opens = re.compile(hint.opens)
        self.history = ""
        self._rates = AcceptanceRates()
        self._guesses: list[list[tuple[int, Kind]]] = []

    def locate(self, written: str) -> int:
        """Moves the cursor to the end of what was written last. Returns how many letters matched."""
        for length in (24, 12, 6, 3):
            end = written[-length:]
            at = self.letters.find(end, max(self.cursor - len(end), 0), None if length > 3 else self.cursor + 100)
            if at < 0 and length > 3:
                at = self.letters.rfind(end)
            if end and at >= 0:
                self.cursor = at + len(end)
                return length
        return 0

    def learn(self, new: list[int]) -> None:
        """Every guess is scored, also those that were not sent, so that drafting can start again."""
        for guess in self._guesses:
            for token, (guessed, (kind, _)) in zip(new, guess, strict=False):
                self._rates.record(kind, token == guessed)
                if token != guessed:
                    break

    def choose(self, guesses: list[list[tuple[int, Kind]]], min_chance: float) -> list[int]:
        """Cuts each guess where it becomes too unlikely, and returns the one with the most expected tokens."""
        self._guesses = guesses
        best = []
        best_expected = 0.0
        for guess in guesses:
            draft = []
            chance = 1.0
            expected = 0.0
            for token, kind in guess:
                chance *= self._rates.chance(*kind)
                if chance <= min_chance:
                    break
                draft.append(token)
                expected += chance
            if expected > best_expected:
                best = draft
                best_expected = expected
        return best
