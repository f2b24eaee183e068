"""Token ids to text, a token at a time, ending at a stop string."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Holds back half a character, and any text that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._stream = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:
            # With byte fallback, a stray byte changes how the bytes before it decode, and the stream gives up.
            self._stream = DecodeStream([*self._undecoded, token], skip_special_tokens=True)
            piece = self._tokenizer.decode([*self._undecoded, token], skip_special_tokens=True)
        if piece is None:
            self._undecoded.append(token)
            return ""
        self._undecoded.clear()
        text = self._held + piece
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        certain = next((i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)), len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """What was held back when the answer ended. A cut-off character becomes U+FFFD."""
        return self._held + str(self._tokenizer.decode(self._undecoded, skip_special_tokens=True))
