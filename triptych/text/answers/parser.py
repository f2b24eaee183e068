"""Splits an answer's streamed text into reasoning, content and tool calls.

Where there may be calls, the answer keeps to our grammar. So a call's header is exact, and its arguments are valid.
"""

from collections.abc import Callable, Collection

from triptych.text.answers.arguments import ArgumentReader, argument_reader
from triptych.text.answers.markup import ANALYSIS, ANSWER, END_ANALYSIS, END_ANSWER
from triptych.text.markers import split_at
from triptych.types import CallPiece, Delta, OutputFormat


class AnswerParser:
    """A state machine. Each state is a method that consumes what text it can, and returns whether the state changed.

    Whitespace beside a marker is dropped.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        first_states = {"never": self._answer_start, "optional": self._start, "open": self._reasoning}
        self._state: Callable[[], bool] = first_states[output_format.reasoning]
        self._delta = Delta()
        self._unread = ""
        # Trailing whitespace waits here until it is known whether text or a marker follows it.
        self._held_whitespace = ""
        self._after_marker = output_format.reasoning == "open"
        # The opening tags that may still come, each with its closing tag.
        self._reasoning_tags = dict([output_format.reasoning_tags])
        if output_format.wrapped:
            self._reasoning_tags[ANALYSIS] = END_ANALYSIS
        self._closing_tag = output_format.reasoning_tags[1]
        # What goes between an <analysis> and a <think> that follows it.
        self._separator = ""
        self._num_calls = 0
        self._reader: ArgumentReader | None = None

    @property
    def ended_in_call(self) -> bool:
        return self._state == self._between_calls

    def add(self, text: str, last: bool = False) -> Delta:
        self._unread += text
        self._delta = Delta()
        while self._state():
            pass
        if last and self._state == self._reasoning:
            if self._unread:
                self._delta.reasoning += self._separator + self._held_whitespace + self._unread
        elif last and self._state not in (self._between_calls, self._after_answer):
            self._delta.content += self._held_whitespace + self._unread
        return self._delta

    def _start(self) -> bool:
        marker = self._take_marker(self._reasoning_tags)
        if marker is None:
            return False
        self._state = self._reasoning if marker else self._answer_start
        self._closing_tag = self._reasoning_tags.get(marker, "")
        return True

    def _reasoning(self) -> bool:
        text, marker = self._take_until([self._closing_tag])
        if text:
            self._delta.reasoning += self._separator + text
            self._separator = ""
        if marker == END_ANALYSIS:
            self._state = self._start
            del self._reasoning_tags[ANALYSIS]
            self._separator = "\n\n"
        elif marker:
            self._state = self._answer_start
        return bool(marker)

    def _answer_start(self) -> bool:
        header = self._take_marker([ANSWER, *self._format.calls] if self._format.wrapped else self._format.calls)
        if header is None:
            return False
        if header == ANSWER:
            self._state = self._wrapped_content
            return True
        self._state = self._content
        self._open_call(header)
        return True

    def _wrapped_content(self) -> bool:
        text, marker = self._take_until([END_ANSWER, *self._format.calls])
        self._delta.content += text
        if marker == END_ANSWER:
            self._state = self._after_answer
            return True
        return self._open_call(marker)

    def _after_answer(self) -> bool:
        """Whitespace after </answer> is kept only if text follows it."""
        self._held_whitespace += self._unread
        self._unread = ""
        if self._held_whitespace.strip():
            self._unread = self._held_whitespace
            self._held_whitespace = ""
            self._state = self._content
        return bool(self._unread)

    def _content(self) -> bool:
        if not self._format.text_before_calls:
            self._delta.content += self._unread
            self._unread = ""
            return False
        text, header = self._take_until(self._format.calls)
        self._delta.content += text
        return self._open_call(header)

    def _arguments(self) -> bool:
        assert self._reader
        text = self._reader.add(self._unread)
        self._unread = ""
        if text and not self._delta.calls:
            self._delta.calls.append(CallPiece(self._num_calls - 1, None))
        if text:
            self._delta.calls[-1].arguments += text
        if self._reader.done:
            self._unread = self._reader.unread
            self._state = self._between_calls
        return self._reader.done

    def _between_calls(self) -> bool:
        return self._open_call(self._take_until(self._format.calls)[1])

    def _open_call(self, header: str) -> bool:
        if header:
            name = self._format.calls[header]
            self._delta.calls.append(CallPiece(self._num_calls, name))
            self._reader = argument_reader(self._format, name)
            self._num_calls += 1
            self._state = self._arguments
        return bool(header)

    def _take_marker(self, markers: Collection[str]) -> str | None:
        """Consumes and returns the marker that comes next. Returns "" if none does, and None if it cannot tell yet."""
        text = self._unread.lstrip()
        if self._after_marker:
            self._unread = text
            self._after_marker = not text
        for marker in markers:
            if text.startswith(marker):
                self._unread = text[len(marker) :]
                self._after_marker = True
                return marker
        return None if self._after_marker or any(marker.startswith(text) for marker in markers) else ""

    def _take_until(self, markers: Collection[str]) -> tuple[str, str]:
        """Consumes and returns the text that cannot be part of a marker, and the marker after it, if that has come."""
        if self._after_marker:
            self._unread = self._unread.lstrip()
            self._after_marker = not self._unread
        text, marker, self._unread = split_at(self._unread, markers)
        certain = text.rstrip()
        out = self._held_whitespace + certain if certain else ""
        if marker:
            self._held_whitespace = ""
            self._after_marker = True
        elif certain:
            self._held_whitespace = text[len(certain) :]
        else:
            self._held_whitespace += text
        return out, marker
