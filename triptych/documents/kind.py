"""Document parsers. They have a chat model's stages, and some of them chat too."""

from typing import Any

from triptych.chat.kind import ChatModel, decoder_capacity, encoder_capacity
from triptych.documents.task import ParseTask
from triptych.graph.kind import Task, TaskContext
from triptych.media.examples import red_circle
from triptych.models.registry import find_family
from triptych.runtime.checkpoints.source import Checkpoint


class DocumentParser(ChatModel):
    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        family_spec = find_family(checkpoint.config)
        return family_spec is not None and family_spec.may_parse

    def tasks(self, context: TaskContext) -> list[Task]:
        max_rendered = encoder_capacity(self, context.gpu_stages)
        if context.is_batch:
            max_in_flight = self.batch_limits(context.gpu_stages).max_requests
        else:
            max_in_flight = max_rendered + decoder_capacity(self)
        return [*super().tasks(context), ParseTask(context, max_rendered, max_in_flight)]

    def example_request(self) -> tuple[str, dict[str, Any]]:
        if self.model.family_spec.supports_chat:
            return super().example_request()
        return "ocr", {"document": {"image_url": red_circle()}, "max_tokens": 64}
