"""What the ingress and a job's driver know of a pipeline. It holds none of the user's code."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from triptych.errors import LoadError
from triptych.pipelines.function import PipelineFunction
from triptych.pipelines.settings import PipelineSettings
from triptych.pipelines.signature import Signature, signature_of
from triptych.settings import ModelSettings


@dataclass(frozen=True)
class PipelineSpec:
    """`models` are those that the function is known to use, and `reachable` are all that it may use."""

    name: str
    settings: PipelineSettings
    description: str
    signature: Signature
    models: frozenset[str]
    reachable: frozenset[str]


def describe_pipeline(
    function: PipelineFunction, settings: PipelineSettings, models: Mapping[str, ModelSettings], stages: Collection[str]
) -> PipelineSpec:
    """Raises `LoadError` if the function uses a model that the config does not have."""
    model_of = {name: key for key, model in models.items() for name in (key, *model.aliases, *model.adapters)}
    model_of |= {name: name for name in stages}
    names = function.uses.names if settings.models is None else settings.models
    if unknown := sorted(set(names) - model_of.keys()):
        raise LoadError(f"pipeline '{function.name}' uses '{unknown[0]}', but the config has {', '.join(model_of)}")
    used = {model_of[name] for name in names}
    rewrites = (models[name].rewrite for name in used & models.keys())
    used |= {model_of[rewrite.model] for rewrite in rewrites if rewrite}
    is_complete = settings.models is not None or function.uses.is_complete
    reachable = used if is_complete else model_of.values()

    return PipelineSpec(
        function.name, settings, function.description, signature_of(function), frozenset(used), frozenset(reachable)
    )
