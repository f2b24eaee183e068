"""The `triptych` command."""

import asyncio
import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from triptych.documents.types import Mode, PageOptions
from triptych.errors import JobError, RayStartError
from triptych.types import Detail

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

# Typer takes a list of choices only as an enumeration.
Export = StrEnum("Export", ["txt", "jsonl", "csv", "imagefolder", "webdataset"])
Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders, globs, manifests or shards.")]
Output = Annotated[str, typer.Option(metavar="DIR", help="A folder, or s3://. A job that is already there goes on.")]
ModelName = Annotated[str | None, typer.Option(help="A name in the config, a hub id or a folder.")]
ConfigFile = Annotated[Path | None, typer.Option(help="A Serve config file, for its models, pools and limits.")]
TrafficFile = Annotated[Path, typer.Argument(help="The kinds of request, their rates and the latency target.")]
ServerUrl = Annotated[
    str | None, typer.Option(help="Use the models of this running Triptych server, at batch priority.")
]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Replace the rows that failed before.")]
SkipUnreachable = Annotated[
    bool, typer.Option("--skip-unreachable", help="Record a URL whose server stays down as a failed row.")
]


@cli.callback()
def main(context: typer.Context) -> None:
    """Multimodal models as a Ray Serve graph, and as bulk jobs."""
    # Ray reads these variables when it is imported, so each command imports it only after this has run.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    # Despite its name, this keeps Ray's own ports on loopback on every system.
    if "RAY_ADDRESS" not in os.environ:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Once a job is stopped, its pipeline's thread must not start another Ray.
    if context.invoked_subcommand != "serve":
        os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
    # On a few cores, the stages must not run at a lower priority than other programs.
    os.environ.setdefault("RAY_worker_niceness", "0")


@cli.command()
def serve(
    config: Annotated[Path | None, typer.Argument(help="A Serve config file. Without one, the default graph.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port to listen on.")] = None,
    metrics_port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port for Prometheus.")] = None,
) -> None:
    """Serve a graph on this machine."""
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # On a few cores, the stages must not lose time to the loop of Serve's controller.
    os.environ.setdefault("RAY_SERVE_CONTROL_LOOP_INTERVAL_S", "0.4")
    importlib.import_module("graphs.preload")
    from graphs.launch import launch
    from graphs.serve_file import read_serve_file

    with _exit_on(ValueError):
        launch(*read_serve_file(config, host, port), metrics_port)


@cli.command()
def check(
    model: Annotated[str, typer.Argument(help="A name in the config, a hub id or a folder.")],
    config: ConfigFile = None,
) -> None:
    """Say how a model would run, before its weights are downloaded."""
    from graphs.check import check_model

    with _exit_on(ValueError):
        can_run = check_model(model, config)
    raise typer.Exit(0 if can_run else 1)


@cli.command()
def caption(
    inputs: Inputs,
    output: Output,
    model: ModelName = None,
    prompt: Annotated[
        str | None, typer.Option(help="For each row that has none of its own. {NAME} is a column's value.")
    ] = None,
    detail: Annotated[Detail, typer.Option(help="As in a chat request.")] = "auto",
    schema: Annotated[Path | None, typer.Option(help="A file with a JSON schema for the captions.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="For each caption.")] = 256,
    export: Annotated[list[Export] | None, typer.Option(help="Also write the captions in this form.")] = None,
    drop_truncated: Annotated[
        bool, typer.Option("--drop-truncated", help="Leave captions that were cut off out of the exports.")
    ] = False,
    config: ConfigFile = None,
    url: ServerUrl = None,
    retry_failed: RetryFailed = False,
    skip_unreachable: SkipUnreachable = False,
) -> None:
    """Caption images and videos."""
    from graphs.jobs.command import RunOptions, run
    from graphs.jobs.job import caption_job

    with _exit_on(JobError, OSError):
        json_schema = _read_schema(schema) if schema else None
        job = caption_job(config, model, prompt, detail, json_schema, max_tokens, output, url)
        run(job, inputs, output, RunOptions(retry_failed, skip_unreachable, export or (), drop_truncated))


@cli.command()
def parse(
    inputs: Inputs,
    output: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A folder, or s3://. A job there goes on. Without it, Markdown is printed."),
    ] = None,
    mode: Annotated[
        Mode | None,
        typer.Option(help="auto: a PDF's text layer, and the model for the rest. A job that goes on keeps its own."),
    ] = None,
    model: ModelName = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For each page.")] = None,
    config: ConfigFile = None,
    retry_failed: RetryFailed = False,
    skip_unreachable: SkipUnreachable = False,
    chunk_tokens: Annotated[int | None, typer.Option(help="Also cut chunks for search, of at most this size.")] = None,
    schema: Annotated[Path | None, typer.Option(help="A file with a JSON schema to fill from each document.")] = None,
    describe_figures: Annotated[bool, typer.Option("--describe-figures", help="Describe each figure.")] = False,
    figure_schema: Annotated[Path | None, typer.Option(help="A file with a JSON schema for each figure.")] = None,
    annotation_model: Annotated[str | None, typer.Option(help="The chat model for schemas and figures.")] = None,
    searchable_pdf: Annotated[
        bool, typer.Option("--searchable-pdf", help="Also write each PDF or scan with invisible text.")
    ] = False,
) -> None:
    """Turn PDFs, scans, and office and web files into Markdown."""
    from triptych.documents.whole.builder import Exports

    with _exit_on(JobError, OSError):
        schemas = [_read_schema(path) if path else None for path in (schema, figure_schema)]
        exports = Exports(chunk_tokens, schemas[0], describe_figures, schemas[1], annotation_model, searchable_pdf)
    if output is None:
        from graphs.print_pages import print_documents

        with _exit_on(JobError, OSError):
            succeeded = print_documents(inputs, config, model, PageOptions(max_tokens, mode=mode or "auto"), exports)
        raise typer.Exit(0 if succeeded else 1)

    from graphs.jobs.command import RunOptions, run
    from graphs.jobs.job import parse_job
    from triptych.documents.job import ParseJob
    from triptych.jobs.folder import stored_settings
    from triptych.jobs.storage import to_uri

    with _exit_on(JobError, OSError):
        stored = stored_settings(to_uri(output), ParseJob) or {}
        job = parse_job(config, model, max_tokens, mode or stored.get("mode", "auto"))
        run(
            job,
            inputs,
            output,
            RunOptions(retry_failed, skip_unreachable, document_exports=exports, config_file=config),
        )


@cli.command()
def generate(
    manifests: Annotated[list[str], typer.Argument(metavar="MANIFEST...", help="Tables with a column `prompt`.")],
    output: Output,
    model: ModelName = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT, for each row that has none of its own.")] = None,
    steps: Annotated[int | None, typer.Option(help="For each row that has no num_inference_steps.")] = None,
    guidance_scale: Annotated[float | None, typer.Option(help="For each row that has none of its own.")] = None,
    config: ConfigFile = None,
    retry_failed: RetryFailed = False,
) -> None:
    """Generate an image for each prompt in a manifest."""
    from graphs.jobs.command import RunOptions, run
    from graphs.jobs.generate_job import generate_job

    with _exit_on(JobError, OSError):
        defaults = {"size": size, "num_inference_steps": steps, "guidance_scale": guidance_scale}
        run(generate_job(config, model, defaults), manifests, output, RunOptions(retry_failed))


@cli.command("run")
def run_pipeline(
    name: Annotated[str, typer.Argument(help="A name under `pipelines` in the config.")],
    inputs: Inputs,
    output: Output,
    config: ConfigFile = None,
    url: ServerUrl = None,
    export: Annotated[
        list[str] | None, typer.Option(metavar="FORMAT", help="Also write the rows in this form.")
    ] = None,
    retry_failed: RetryFailed = False,
    skip_unreachable: SkipUnreachable = False,
) -> None:
    """Run a pipeline on each file, or on each row of a manifest."""
    from graphs.jobs.command import RunOptions, run
    from graphs.jobs.pipeline_job import pipeline_job

    with _exit_on(JobError, OSError):
        configured = pipeline_job(config, name, url)
        formats = configured.job.export_formats
        if unknown := [each for each in export or () if each not in formats]:
            raise JobError(f"--export takes {', '.join(formats) or 'no format'} here, and not {unknown[0]!r}")
        run(configured, inputs, output, RunOptions(retry_failed, skip_unreachable, export or ()))


@cli.command()
def compare(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="PDFs and images, as paths or URLs.")],
    model: Annotated[list[str], typer.Option(help="A name in the config, a hub id or a folder. Repeat it.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The HTML page to write.")] = Path("compare.html"),
    mode: Annotated[Literal["model", "auto"], typer.Option(help="model: each parser reads every page.")] = "model",
    max_pages: Annotated[int, typer.Option(min=1, help="Of each file, from its start.")] = 10,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For each page or region.")] = None,
    config: ConfigFile = None,
) -> None:
    """Show parsers side by side on your own files."""
    from graphs.compare import command

    with _exit_on(JobError, OSError):
        command.compare(files, model, config, PageOptions(max_tokens, mode=mode), max_pages, output)


@cli.command()
def profile(
    traffic: TrafficFile,
    accelerator: Annotated[str, typer.Option(help="Ray's name for the server's GPU type, such as H100.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The profile to write.")],
    url: Annotated[str, typer.Option(help="A server with the model, and no other work.")] = "http://127.0.0.1:8000",
    burst: Annotated[int, typer.Option(min=1, help="Requests to send at once: about a batch.")] = 64,
) -> None:
    """Measure what each kind of request costs each stage."""
    from cluster.planning.files import Traffic, read_traffic
    from graphs.planning.measure import measure, measure_graph

    with _exit_on(ValueError, OSError):
        output.parent.mkdir(parents=True, exist_ok=True)
        day = read_traffic(traffic)
        options = (traffic.parent, accelerator, burst, typer.echo)
        measuring = measure(url, day, *options) if isinstance(day, Traffic) else measure_graph(url, day, *options)
        measured = asyncio.run(measuring)
        output.write_text(measured.model_dump_json(indent=1) + "\n", "utf-8")


@cli.command()
def plan(
    traffic: TrafficFile,
    profile: Annotated[list[Path], typer.Option(metavar="FILE", help="One for each type of GPU to consider.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="For the plot and the config.")],
    config: Annotated[Path | None, typer.Option(help="The Serve config file that was profiled.")] = None,
) -> None:
    """Find the GPUs that a day's traffic needs, and write a config for them."""
    from graphs.planning.command import run

    with _exit_on(ValueError, OSError):
        run(traffic, profile, config, output)


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise JobError(f"{path} is not a JSON object: {error}") from None


@contextmanager
def _exit_on(*error_types: type[Exception]) -> Iterator[None]:
    """Ends the command with one line and no traceback, for errors that the user can mend."""
    error_types = (*error_types, RayStartError)
    try:
        yield
    except error_types as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


if __name__ == "__main__":
    cli()
