"""The job commands, run as a user runs them."""

import subprocess

from benchmarks.jobs import TRIPTYCH


def triptych(*arguments, **options):
    result = subprocess.run([*TRIPTYCH, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result
