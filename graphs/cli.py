"""The `triptych` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@cli.callback()
def main() -> None:
    """Multimodal models as a Ray Serve graph."""
    # Ray reads these on import, so commands import it themselves.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")


@cli.command()
def serve(
    config: Annotated[Path | None, typer.Argument(help="A Serve config file. Without one, the default graph.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port to listen on.")] = None,
) -> None:
    """Serve a graph on this machine."""
    # Despite its name, this keeps Ray's own ports on loopback on every system.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # On a few cores, the stages must not give way to other programs, or to Serve's idle controller.
    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ.setdefault("RAY_SERVE_CONTROL_LOOP_INTERVAL_S", "0.4")
    from graphs.launch import launch
    from graphs.serve_file import read_serve_file

    try:
        launch(*read_serve_file(config, host, port))
    except ValueError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


if __name__ == "__main__":
    cli()
