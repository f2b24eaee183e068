"""SubRip and WebVTT files. What was said stays text: it can neither begin a cue nor become markup."""

import html
import re
from typing import NamedTuple

# SubRip has no escapes. An invisible word joiner breaks up what players would take for a tag or a cue's arrow.
_SRT_MARKUP = re.compile(r"<(?=[/\w])|\{(?=\\|\w:)|--(?=>)|\\(?=[Nnh])")
_WORD_JOINER = "\u2060"


class Cue(NamedTuple):
    start: float
    end: float
    text: str


def srt(cues: list[Cue]) -> str:
    blocks = []
    for number, cue in enumerate(_single_lines(cues), 1):
        text = _SRT_MARKUP.sub(rf"\g<0>{_WORD_JOINER}", cue.text)
        blocks.append(f"{number}\n{_times(cue, ',')}\n{text}\n\n")
    return "".join(blocks)


def vtt(cues: list[Cue]) -> str:
    blocks = [f"{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in _single_lines(cues)]
    return "WEBVTT\n\n" + "".join(blocks)


def _single_lines(cues: list[Cue]) -> list[Cue]:
    lines = (cue._replace(text=" ".join(cue.text.replace("\0", " ").split())) for cue in cues)
    return [cue for cue in lines if cue.text]


def _times(cue: Cue, decimal_mark: str) -> str:
    return f"{_clock(cue.start, decimal_mark)} --> {_clock(cue.end, decimal_mark)}"


def _clock(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
