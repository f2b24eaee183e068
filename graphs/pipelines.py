"""Imports a config's pipelines, and checks them against its models."""

from graphs.config import GraphConfig
from triptych.errors import LoadError
from triptych.pipelines.function import PipelineFunction
from triptych.pipelines.spec import PipelineSpec, describe_pipeline


def load_pipeline(config: GraphConfig, name: str) -> tuple[PipelineFunction, PipelineSpec]:
    """Raises ValueError with a message for the operator."""
    if name not in config.pipelines:
        known = f"Its pipelines are {', '.join(config.pipelines)}" if config.pipelines else "It has no `pipelines`"
        raise ValueError(f"the config has no pipeline '{name}'. {known}")
    settings = config.pipelines[name]
    try:
        function = PipelineFunction(name, settings, config.code_folder)
        return function, describe_pipeline(function, settings, config.models, config.stages)
    except LoadError as error:
        raise ValueError(str(error)) from error


def pipeline_specs(config: GraphConfig) -> dict[str, PipelineSpec]:
    return {name: load_pipeline(config, name)[1] for name in config.pipelines}
