"""The model's part of the media stage: an order and its conversation become a script."""

from dataclasses import replace

from triptych.drawing.types import Order
from triptych.errors import BadRequest, unsupported
from triptych.families.hunyuan.family import HunyuanImage3
from triptych.families.hunyuan.sequence import Script
from triptych.families.hunyuan.sizes import nearest
from triptych.families.hunyuan.system_prompts import SystemPrompts
from triptych.model import Model
from triptych.types import Message

# The tags around an image and around what is written before it, with room to spare.
MARKS = 16


class Writer:
    def __init__(self, model: Model) -> None:
        self._family = HunyuanImage3(model)
        self._family.load_preprocessing()
        self._system_prompts = SystemPrompts(model.checkpoint, self._family.generation.get("use_system_prompt"))

    def script(self, order: Order, messages: list[Message]) -> tuple[Order, Script]:
        """Up to where the assistant goes on. It refuses a sequence that the image would not fit after."""
        family, order = self._family, self._settled(order)
        if order.system_prompt is not None or all(message.role != "system" for message in messages):
            given = order.system_prompt
            system = self._system_prompts.usual(order.bot_task or "") if given is None else given
            messages = [Message("system", (system,)), *messages] if system else messages
        supplied = [order.reasoning or "", order.revised_prompt or ""]
        family.template.check_size([supplied, [(message.parts, message.extras) for message in messages]])
        script = family.conversation(messages, family.instructed)
        needed = len(script.tokens) + sum(len(family.template.encode_plain(text)) for text in supplied)
        if (needed := needed + image_room(family, order)) > family.context:
            raise BadRequest(
                f"The request needs {needed} tokens with its image, but the model's context holds {family.context}. "
                "Shorten the prompt, or send fewer images.",
                "context_length_exceeded",
                "prompt",
            )
        return order, script

    def _settled(self, order: Order) -> Order:
        family, usual = self._family, self._family.generation
        if order.size and order.size not in family.sizes:
            order = replace(order, size=nearest(list(family.sizes), order.size), output_size=order.size)
        task = order.bot_task or usual.get("bot_task", "image")
        for param, tag in (("reasoning", "think"), ("revised_prompt", "recaption")):
            if order.bot_task and getattr(order, param) and tag not in task:
                raise unsupported(param, f"bot_task '{task}' has no place for it")
        guidance = usual.get("diff_guidance_scale", 5.0) if order.guidance_scale is None else order.guidance_scale
        steps = order.num_inference_steps or usual.get("diff_infer_steps", 50)
        return replace(order, bot_task=task, num_inference_steps=steps, guidance_scale=guidance)


def image_room(family: HunyuanImage3, order: Order) -> int:
    sizes = [order.size] if order.size else family.sizes
    return max(width * height for width, height in sizes) // family.scale**2 + MARKS
