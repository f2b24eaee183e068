"""Finding markers in text that arrives in pieces."""

from collections.abc import Collection


def split_at(text: str, markers: Collection[str]) -> tuple[str, str, str]:
    """Like `str.partition`, at the first marker. If there is none, the last part is the tail that may begin one."""
    if not markers:
        return text, "", ""
    if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
        at, marker = min(found)
        return text[:at], marker, text[at + len(marker) :]
    certain = next((i for i in range(len(text)) if any(m.startswith(text[i:]) for m in markers)), len(text))
    return text[:certain], "", text[certain:]
