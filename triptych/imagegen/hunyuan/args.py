"""The request parameters that only HunyuanImage-3 takes. They travel in `ImageParams.extra_args`."""

from typing import Literal, NamedTuple

BotTask = Literal["image", "think", "recaption", "think_recaption"]


class HunyuanArgs(NamedTuple):
    system_prompt: str | None = None
    # What the model writes before it generates the image, as a `BotTask`.
    bot_task: str | None = None
    # The caller's own texts, in place of what the model would write between <think> and <recaption> tags.
    reasoning: str | None = None
    revised_prompt: str | None = None
