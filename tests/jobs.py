"""The job commands, run as a user runs them, and jobs with no model, for tests of their inputs and folders."""

import subprocess

from benchmarks.jobs import TRIPTYCH
from triptych.chat.job import CaptionJob
from triptych.documents.job import ParseJob
from triptych.documents.no_model import NoModel
from triptych.settings import Limits

CAPTION = CaptionJob(NoModel(), Limits(), None, prompt=None, detail="auto", schema=None, max_tokens=8)
PARSE = ParseJob(NoModel(), Limits(), None, max_tokens=None, mode="auto")


def triptych(*arguments, **options):
    result = subprocess.run([*TRIPTYCH, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result
