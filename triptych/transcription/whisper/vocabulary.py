"""Whisper's tokens. Text comes first, then `end` and the other control tokens, and last the timestamps."""

import re

from tokenizers import Tokenizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE, WhisperTokenizer

from triptych.errors import LoadError
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.transcription.types import DecodingParams, Language
from triptych.transcription.whisper.config import generation_config

# The English-only models have one token fewer.
_MULTILINGUAL_VOCAB_SIZE = 51_865


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizer = WhisperTokenizer.from_pretrained(checkpoint.folder()).backend_tokenizer
        # This one lacks the control tokens, so a user's text can never become one.
        self._text = Tokenizer(tokenizer.model)
        self._text.pre_tokenizer = tokenizer.pre_tokenizer
        self._text.decoder = tokenizer.decoder

        def control(name: str) -> int:
            token: int | None = tokenizer.token_to_id(f"<|{name}|>")
            if token is None:
                raise LoadError(f"its tokenizer is missing, or lacks Whisper's token <|{name}|>")
            return token

        self.end = control("endoftext")
        self.start = control("startoftranscript")
        self.no_timestamps = control("notimestamps")
        self.no_speech = self.no_timestamps - 1
        self.first_timestamp = self.no_timestamps + 1
        self._start_of_prompt = control("startofprev")
        self._transcribe = control("transcribe")
        self._translate = control("translate")

        generation = generation_config(checkpoint)
        has_multilingual_size = checkpoint.config["vocab_size"] >= _MULTILINGUAL_VOCAB_SIZE
        self.is_multilingual: bool = generation.get("is_multilingual", has_multilingual_size)
        tokens = {
            code: tokenizer.token_to_id(f"<|{code}|>") for code in (LANGUAGES if self.is_multilingual else ["en"])
        }
        # From a language's code to its token.
        self.languages: dict[str, int] = {code: token for code, token in tokens.items() if token is not None}
        # A fine-tune may name the one language that it was trained on.
        default = generation.get("language") if self.is_multilingual else "en"
        self.default_language = self.find_language(default.strip("<|>")) if isinstance(default, str) else None

    def find_language(self, name: str) -> Language | None:
        """Takes a code such as "pt", a tag such as "pt-BR", or an English name."""
        name = name.strip().lower()
        code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
        # Whisper's code for Javanese is not the standard one.
        code = "jw" if code == "jv" else code
        return Language(code, LANGUAGES[code]) if code in self.languages else None

    def prefix(self, params: DecodingParams, language: Language) -> list[int]:
        """The tokens that the decoder continues."""
        tokens = [self._start_of_prompt, *params.prompt_tokens] if params.prompt_tokens else []
        tokens.append(self.start)
        if self.is_multilingual:
            tokens += [self.languages[language.code], self._translate if params.translate else self._transcribe]
        return tokens

    def encode(self, text: str) -> list[int]:
        # A lone surrogate, which JSON allows, is no text to the tokenizer.
        tokens: list[int] = self._text.encode(text.encode(errors="replace").decode()).ids
        return tokens

    def decode(self, tokens: list[int]) -> str:
        """Leaves out control tokens and timestamps."""
        text: str = self._text.decode([token for token in tokens if token < self.end])
        return text
