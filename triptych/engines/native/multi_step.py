"""Multi-step decoding: how many steps to queue on a GPU at once.

Scheduling a step and recording its tokens takes the host some time for each request. With a small model or a large
batch, that is longer than the GPU needs for the step. One round of that work can serve several steps in a row.
"""

MAX_STEPS = 8
# The host's work should take between these shares of a round. The encoder and the event loop need the GIL too.
_MIN_HOST_SHARE = 0.2
_MAX_HOST_SHARE = 0.5
# A new request waits for up to two rounds.
_MAX_ROUND_SECONDS = 0.04


class MultiStepPolicy:
    def __init__(self) -> None:
        self.num_steps = 1

    def observe(self, num_steps: int, seconds: float, waited: float) -> None:
        """A round of `num_steps` decoding steps took `seconds`, of which the host `waited` some for the GPU."""
        if num_steps != self.num_steps:
            return
        host_share = 1 - waited / seconds
        if host_share < _MIN_HOST_SHARE or (seconds > _MAX_ROUND_SECONDS and host_share < _MAX_HOST_SHARE):
            self.num_steps = max(num_steps // 2, 1)
        elif host_share > _MAX_HOST_SHARE and 2 * seconds < _MAX_ROUND_SECONDS:
            self.num_steps = min(2 * num_steps, MAX_STEPS)
