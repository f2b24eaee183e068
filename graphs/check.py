"""`triptych check`: how a model would run, before any of its weights are downloaded."""

from pathlib import Path

import typer
from huggingface_hub.utils import disable_progress_bars

from graphs.serve_file import read_serve_file
from triptych.preflight.report import Report, inspect_model, memory_fault
from triptych.runtime.devices.memory import memory_capacity
from triptych.settings import ModelSettings


def check_model(name: str, config_file: Path | None) -> bool:
    """Prints the report, and returns whether the model can run. `name` is in the config, or is a hub id or a folder."""
    _, config = read_serve_file(config_file, None, None)
    adapters = {adapter: key for key, model in config.models.items() for adapter in model.adapters}
    key = (config.aliases | adapters).get(name, name)
    settings = config.models.get(key) or ModelSettings(source=name)
    with disable_progress_bars():
        report = inspect_model(key, settings)
    if fault := memory_fault(report):
        # A config with pools may be meant for other machines.
        if config.pools:
            report.gaps.append(f"Running it here: {fault}.")
        else:
            report.faults.append(fault)
    for label, lines in _sections(settings, report).items():
        for number, line in enumerate(lines):
            typer.echo(f"{'' if number else label:<15}{line}")
    return not report.faults


def _sections(settings: ModelSettings, report: Report) -> dict[str, list[str]]:
    path = [report.path] if report.path else []
    path += [f"Not {other}: {reason}." for other, reason in report.passed_over.items()]
    faults = [f"It cannot run: {fault.rstrip('.')}." for fault in report.faults]
    return {
        "Model": [settings.source],
        "Path": path,
        "Engine": [report.engine] if report.engine else [],
        "Memory": _memory(report),
        "Will not work": report.gaps,
        "Result": faults or ["It can run."],
    }


def _memory(report: Report) -> list[str]:
    lines = []
    for name, stage in report.stages.items():
        dtype = str(stage.dtype).removeprefix("torch.")
        device = f"GPUs with {_size(stage.gpu_bytes)}" if stage.gpu_bytes else "the CPU"
        lines.append(f"{name}: {_size(stage.weight_bytes)} of weights, run in {dtype} on {device}")
    if report.file_bytes:
        lines.append(f"weights: {_size(report.file_bytes)} in its files")
    if report.kv_token_bytes:
        whole_context = f"{_size(report.kv_token_bytes * report.context)} for its context of {report.context:,}"
        lines.append(f"KV cache: {_size(report.kv_token_bytes)} a token, and {whole_context}")
    if report.state_bytes:
        lines.append(f"recurrent state: {_size(report.state_bytes)} a request")
    return [*lines, f"This machine has {_size(memory_capacity())}."] if lines else []


def _size(num_bytes: int) -> str:
    for name, unit in {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}.items():
        if num_bytes >= unit:
            return f"{num_bytes / unit:,.1f} {name}"
    return f"{num_bytes} bytes"
