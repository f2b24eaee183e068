"""A real Ray whose first start times out, as on a busy machine."""

import os
import subprocess
import sys

import pytest

# Python runs this in every process that has its folder on the path. The raylet waits 15 seconds for this agent.
SLOW_AGENT = """
import pathlib, sys, time

mark = pathlib.Path(__file__).with_name("was slow")
if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv[:3]) and not mark.exists():
    mark.touch()
    time.sleep(20)
"""
PROGRAM = """
import psutil, ray
from graphs.ray_start import start_ray

start_ray()
print(ray.get(ray.remote(lambda: 6 * 7).remote()), [p.name() for p in psutil.Process().children()].count("gcs_server"))
"""


@pytest.mark.slow
def test_ray_is_started_again_and_the_first_attempt_leaves_no_server(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_AGENT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join((str(tmp_path), *sys.path))}
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, env=environment)
    assert result.stdout.split() == ["42", "1"], result.stderr
    assert "Ray is slow to start. Trying again (2 of 6)." in result.stderr
    assert "Traceback" not in result.stderr
