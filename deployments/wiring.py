"""A model's tasks, joined to its deployments' handles."""

from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments import metrics
from deployments.api.catalog import Tasks
from deployments.drawing import RemoteDrawer
from deployments.remote import RemoteStages
from deployments.request_id import log
from deployments.topology import CACHE, MEDIA, Topology
from triptych.chat.task import ChatTask
from triptych.documents.task import ParseTask
from triptych.errors import Interrupted
from triptych.graph.pending import PendingCalls
from triptych.graph.priority import Leading, Yielding
from triptych.graph.recovering import Recovering, RecoveringDrawer
from triptych.graph.retry import Attempts
from triptych.imagegen.task import ImageTask
from triptych.settings import Limits


def model_tasks(
    name: str, topology: Topology, handles: dict[str, DeploymentHandle], limits: Limits, expected: PendingCalls
) -> tuple[Tasks, Tasks, int]:
    """A model's tasks for live requests and for batches, and how many requests a batch keeps in flight."""
    model, (drawn, in_stages) = topology.models[name], _page_room(topology, name)
    last = topology.host(name, "decoder" if model.has_decoder else "diffusion")
    attempts = Attempts(limits.max_retries, partial(_note_retry, name))
    stages = Recovering(RemoteStages(name, handles[MEDIA], handles[CACHE], handles[last]), attempts)
    drawer = RecoveringDrawer(RemoteDrawer(name, topology, handles), attempts) if model.draws else None
    encoding, decoding = max(drawn // 4, 1), max((in_stages - drawn) * 3 // 4, 1)
    room = decoding + 2 * encoding

    def tasks(stages: Any, pages: int) -> Tasks:
        chat = ChatTask(model, stages, limits, expected)
        return Tasks(
            chat, ParseTask(model, stages, limits, drawn, pages, expected), ImageTask(chat, drawer) if drawer else None
        )

    if drawer:
        room = model.settings.diffusion.max_running * model.settings.diffusion.replica_limit
    live = Leading(stages, model.settings.decoder.replica_limit)
    return tasks(live, in_stages), tasks(Yielding(stages, live.clear, encoding, decoding), room), room


def _note_retry(model: str, stage: str, error: Interrupted) -> None:
    metrics.record("retries", model, stage, 1)
    log(f"Trying again: {error.message}")


def _page_room(topology: Topology, model: str) -> tuple[int, int]:
    """The pages that keep every encoder busy, and those that also keep every decoder's batch full."""
    encoders = [node for node in topology.nodes if node.model == model and "encoder" in node.stages]
    drawn = sum(node.max_replicas * (12 if node.gpus else 3) for node in encoders) or 1
    decoder = topology.models[model].settings.decoder
    return drawn, drawn + decoder.max_running * decoder.replica_limit
