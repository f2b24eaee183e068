"""The job commands, run as a user runs them."""

import subprocess
import sys

import yaml

TRIPTYCH = sys.executable, "-m", "graphs.cli"


def write_config(path, **models):
    application = {"name": "triptych", "import_path": "graphs.app:build", "args": {"models": models}}
    path.write_text(yaml.safe_dump({"applications": [application]}))
    return path


def triptych(*arguments, **options):
    result = subprocess.run([*TRIPTYCH, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result
