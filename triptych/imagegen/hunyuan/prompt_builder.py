"""The model's part of the media stage: an order and its conversation become a script."""

from dataclasses import replace

from triptych.chat.processor import MediaProcessor
from triptych.errors import BadRequest, unsupported
from triptych.imagegen.hunyuan.family import HunyuanImage3
from triptych.imagegen.hunyuan.sequence import TokenSequence
from triptych.imagegen.hunyuan.sizes import nearest
from triptych.imagegen.hunyuan.system_prompts import SystemPrompts
from triptych.imagegen.types import ImageParams
from triptych.media.pages.source import PageSource
from triptych.models.model import Model
from triptych.settings import Limits
from triptych.types import Message

# The tags around an image and around what is written before it, with room to spare.
MARKS = 16


class PromptBuilder(MediaProcessor):
    _processor: HunyuanImage3

    def __init__(self, model: Model, limits: Limits, pages: PageSource) -> None:
        super().__init__(model, limits, pages)
        self._system_prompts = SystemPrompts(model.checkpoint, self._processor.generation.get("use_system_prompt"))

    def build_sequence(self, params: ImageParams, messages: list[Message]) -> tuple[ImageParams, TokenSequence]:
        """Up to where the assistant goes on. It refuses a sequence that the image would not fit after."""
        family, params = self._processor, self._settled(params)
        if params.system_prompt is not None or all(message.role != "system" for message in messages):
            given = params.system_prompt
            system = self._system_prompts.usual(params.bot_task or "") if given is None else given
            messages = [Message("system", (system,)), *messages] if system else messages
        supplied = [params.reasoning or "", params.revised_prompt or ""]
        family.template.check_size([supplied, [(message.parts, message.extras) for message in messages]])
        script = family.conversation(messages, family.instructed)
        needed = len(script.tokens) + sum(len(family.template.encode_plain(text)) for text in supplied)
        if (needed := needed + image_room(family, params)) > family.context:
            raise BadRequest(
                f"The request needs {needed} tokens with its image, but the model's context holds {family.context}. "
                "Shorten the prompt, or send fewer images.",
                "context_length_exceeded",
                "prompt",
            )
        return params, script

    def _settled(self, params: ImageParams) -> ImageParams:
        family, usual = self._processor, self._processor.generation
        if params.size and params.size not in family.sizes:
            params = replace(params, size=nearest(list(family.sizes), params.size), output_size=params.size)
        task = params.bot_task or usual.get("bot_task", "image")
        for param, tag in (("reasoning", "think"), ("revised_prompt", "recaption")):
            if params.bot_task and getattr(params, param) and tag not in task:
                raise unsupported(param, f"bot_task '{task}' has no place for it")
        guidance = usual.get("diff_guidance_scale", 5.0) if params.guidance_scale is None else params.guidance_scale
        steps = params.num_inference_steps or usual.get("diff_infer_steps", 50)
        return replace(params, bot_task=task, num_inference_steps=steps, guidance_scale=guidance)


def image_room(family: HunyuanImage3, params: ImageParams) -> int:
    sizes = [params.size] if params.size else family.sizes
    return max(width * height for width, height in sizes) // family.scale**2 + MARKS
