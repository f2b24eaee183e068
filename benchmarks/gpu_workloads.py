"""The requests of the GPU comparisons. Every image and prompt is new, so no cache helps."""

import string
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import numpy as np

from benchmarks.client import Trace, ask_all, image_part, makespan, new_images

# An image of this size is 768 tokens.
SIZE = (1024, 768)
_QUESTION = {"type": "text", "text": "Describe it."}
_MAX_FIRST_TOKEN = 0.5
_MAX_SECONDS_A_TOKEN = 0.02
# The search for the highest rate moves by the first ratio, and ends when its bounds are within the second.
_RATE_STEP = 1.2
_RATE_PRECISION = 1.05


class Workloads:
    """Two servers that are asked the same things in the same order get the same requests."""

    def __init__(self, url: str, temperature: float = 0.0) -> None:
        self._url = url
        self._temperature = temperature
        self._random = np.random.default_rng(0)

    def texts(self, count: int, length: int) -> list[Any]:
        """A letter is one token."""
        return ["".join(self._random.choice(list(string.ascii_letters), length)) for _ in range(count)]

    def photos(self, count: int, each: int = 1) -> list[Any]:
        def photo(random: np.random.Generator) -> dict[str, Any]:
            return image_part(new_images(random, 1, SIZE)[0], "auto", "JPEG")

        with ThreadPoolExecutor() as pool:
            parts = list(pool.map(photo, self._random.spawn(count * each)))
        return [[*parts[first : first + each], _QUESTION] for first in range(0, count * each, each)]

    def ask(self, contents: list[Any], tokens: int, delays: list[float] | None = None) -> list[Trace]:
        return ask_all(self._url, "stock", contents, tokens, delays or (), temperature=self._temperature)

    def warm_up(self) -> None:
        self.ask(self.photos(1), 4)
        self.ask(self.photos(48) + self.photos(4, 8) + self.texts(8, 1000) + self.texts(64, 40), 8)

    def rate(self, contents: list[Any], tokens: int) -> float:
        """Requests a second, when all are sent at once."""
        return len(contents) / makespan(self.ask(contents, tokens))

    def streams(self, count: int, rounds: int, tokens: int) -> tuple[float, float]:
        """Each stream asks about images, one after another. Returns requests a second, and the median first token."""

        def stream(contents: list[Any]) -> list[Trace]:
            return [self.ask([content], tokens)[0] for content in contents]

        work = [self.photos(rounds) for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            traces = [trace for each in pool.map(stream, work) for trace in each]
        return len(traces) / makespan(traces), median(trace.first_token for trace in traces)

    def images_beside_streams(self) -> tuple[float, float]:
        """60 images arrive at 10 a second, while 8 streams decode.

        Returns the images' median first token, and the streams' median time a token.
        """
        delays = [0.0] * 8 + [0.5 + index / 10 for index in range(60)]
        traces = self.ask(self.texts(8, 200) + self.photos(60), 400, delays)
        streams = median(trace.seconds_a_token() for trace in traces[:8])
        return median(trace.first_token for trace in traces[8:]), streams

    def goodput(self, first_guess: float, seconds: float, log: Callable[[str], None]) -> float:
        """The most requests a second, half text and half four images, at which the p95 latencies keep their limits."""
        passed = 0.0
        failed = float("inf")
        rate = first_guess
        while failed > passed * _RATE_PRECISION and rate >= 1:
            pairs = max(round(rate * seconds / 2), 1)
            contents = [
                each for pair in zip(self.texts(pairs, 200), self.photos(pairs, 4), strict=True) for each in pair
            ]
            traces = self.ask(contents, 128, sorted(self._random.uniform(0, seconds, len(contents))))
            first_token = np.percentile([trace.first_token for trace in traces], 95)
            token = np.percentile([trace.seconds_a_token() for trace in traces], 95)
            log(f"{rate:.1f} a second: p95 first token {first_token * 1000:.0f} ms, {token * 1000:.1f} ms a token")
            if first_token <= _MAX_FIRST_TOKEN and token <= _MAX_SECONDS_A_TOKEN:
                passed = rate
            else:
                failed = rate
            if failed == float("inf"):
                rate = passed * _RATE_STEP
            elif passed:
                rate = (passed * failed) ** 0.5
            else:
                rate = failed / _RATE_STEP
        return passed
