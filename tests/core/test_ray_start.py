"""What the user is told when Ray does not start. tests/commands has a real slow start."""

import os

import pytest
import ray
from typer.testing import CliRunner

from benchmarks.jobs import write_config
from graphs.cli import cli

TIMEOUT = Exception("The current node timed out during startup.")


@pytest.mark.parametrize(
    ("environment", "error", "attempts", "message"),
    [
        ({}, TIMEOUT, 6, "Ray did not start in 6 attempts."),
        ({}, OSError("The socket's path\nis too long"), 1, "Ray did not start: The socket's path is too long"),
        ({"RAY_ADDRESS": "127.0.0.1:1"}, TIMEOUT, 1, "cannot join the Ray cluster at 127.0.0.1:1: The current node"),
    ],
)
def test_a_ray_that_does_not_start_gets_one_line(
    nemotron, tmp_path, monkeypatch, environment, error, attempts, message
):
    calls = []

    def fail(*arguments, **options):
        calls.append(arguments)
        raise error

    monkeypatch.setattr(ray, "init", fail)
    # The command adds to the environment, which later tests must not inherit.
    monkeypatch.setattr(os, "environ", os.environ | environment)
    (tmp_path / "a.pdf").touch()
    config = write_config(tmp_path / "config.yaml", only={"source": str(nemotron)})
    command = ["parse", tmp_path / "a.pdf", "--output", tmp_path / "out", "--config", config]
    result = CliRunner().invoke(cli, list(map(str, command)))
    assert (result.exit_code, len(calls)) == (1, attempts)
    assert result.stderr.splitlines()[-1].startswith(f"Error: {message}")
