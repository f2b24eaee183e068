"""An answer's text, as it arrives, into reasoning, content and tool calls.

Where there may be calls, the answer keeps to our grammar. So a call's header is exact, and its arguments are JSON.
"""

from collections.abc import Callable, Collection

from triptych.text.answers.markup import ANALYSIS, ANSWER, END_ANALYSIS, END_ANSWER, END_THINK, THINK
from triptych.text.markers import split_at
from triptych.types import CallPiece, Delta, OutputFormat


class AnswerParser:
    """Whitespace beside a marker is layout, and is dropped. Each state reads what it can, and says if it moved on."""

    def __init__(self, form: OutputFormat) -> None:
        self._form, self._unread, self._blank, self._delta = form, "", "", Delta()
        self._state: Callable[[], bool] = {"never": self._opening, "optional": self._start, "open": self._thought}[
            form.reasoning
        ]
        self._after_marker = form.reasoning == "open"
        self._thoughts = {THINK: END_THINK} | ({ANALYSIS: END_ANALYSIS} if form.wrapped else {})
        self._thought_end, self._gap = END_THINK, ""
        self._calls = self._depth = 0
        self._in_string = self._escaped = False

    @property
    def ended_in_call(self) -> bool:
        return self._state == self._between_calls

    def add(self, text: str, last: bool = False) -> Delta:
        self._unread, self._delta = self._unread + text, Delta()
        while self._state():
            pass
        if last and self._state == self._thought:
            self._delta.reasoning += self._gap + self._blank + self._unread if self._unread else ""
        elif last and self._state not in (self._between_calls, self._after_answer):
            self._delta.content += self._blank + self._unread
        return self._delta

    def _start(self) -> bool:
        if (marker := self._begins_with(self._thoughts)) is None:
            return False
        self._state, self._thought_end = self._thought if marker else self._opening, self._thoughts.get(marker, "")
        return True

    def _thought(self) -> bool:
        text, marker = self._until([self._thought_end])
        if text:
            self._delta.reasoning, self._gap = self._delta.reasoning + self._gap + text, ""
        if marker == END_ANALYSIS:
            self._state, self._thoughts, self._gap = self._start, {THINK: END_THINK}, "\n\n"
        elif marker:
            self._state = self._opening
        return bool(marker)

    def _opening(self) -> bool:
        if (header := self._begins_with([ANSWER] if self._form.wrapped else self._form.calls)) is None:
            return False
        if header == ANSWER:
            self._state = self._wrapped_content
            return True
        self._state = self._content
        return self._open_call(header) or True

    def _wrapped_content(self) -> bool:
        text, marker = self._until([END_ANSWER])
        self._delta.content += text
        if marker:
            self._state = self._after_answer
        return bool(marker)

    def _after_answer(self) -> bool:
        """Blanks count only if text follows them."""
        self._blank, self._unread = self._blank + self._unread, ""
        if self._blank.strip():
            self._unread, self._blank, self._state = self._blank, "", self._content
        return bool(self._unread)

    def _content(self) -> bool:
        if not self._form.text_before_calls:
            self._delta.content += self._unread
            self._unread = ""
            return False
        text, header = self._until(self._form.calls)
        self._delta.content += text
        return self._open_call(header)

    def _arguments(self) -> bool:
        end = self._end_of_object()
        text, self._unread = self._unread[:end], self._unread[end:] if end else ""
        if text and not self._delta.calls:
            self._delta.calls.append(CallPiece(self._calls - 1, None))
        if text:
            self._delta.calls[-1].arguments += text
        if end:
            self._state = self._between_calls
        return bool(end)

    def _between_calls(self) -> bool:
        return self._open_call(self._until(self._form.calls)[1])

    def _open_call(self, header: str) -> bool:
        if header:
            self._delta.calls.append(CallPiece(self._calls, self._form.calls[header]))
            self._calls, self._state = self._calls + 1, self._arguments
        return bool(header)

    def _begins_with(self, markers: Collection[str]) -> str | None:
        """Reads the marker that comes next. "" if none does, and None if it is too early to tell."""
        text = self._unread.lstrip()
        if self._after_marker:
            self._unread, self._after_marker = text, not text
        for marker in markers:
            if text.startswith(marker):
                self._unread, self._after_marker = text[len(marker) :], True
                return marker
        return None if self._after_marker or any(marker.startswith(text) for marker in markers) else ""

    def _until(self, markers: Collection[str]) -> tuple[str, str]:
        """Reads the text that is certain, and the marker after it, if that has come."""
        if self._after_marker:
            self._unread = self._unread.lstrip()
            self._after_marker = not self._unread
        text, marker, self._unread = split_at(self._unread, markers)
        certain = text.rstrip()
        out = self._blank + certain if certain else ""
        self._blank = "" if marker else text[len(certain) :] if certain else self._blank + text
        self._after_marker |= bool(marker)
        return out, marker

    def _end_of_object(self) -> int | None:
        for at, letter in enumerate(self._unread):
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
                continue
            self._in_string = letter == '"'
            self._depth += (letter in "{[") - (letter in "}]")
            if not self._depth:
                return at + 1
        return None
