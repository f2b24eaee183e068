"""The job commands, run as a user runs them, and jobs with no model, for tests of their inputs and folders."""

import subprocess
from typing import ClassVar

from benchmarks.jobs import TRIPTYCH
from triptych.chat.job import CaptionJob
from triptych.documents.job import ParseJob
from triptych.documents.no_model import NoModel
from triptych.jobs.folder import JobFolder
from triptych.jobs.inputs import Inputs
from triptych.jobs.listing import Listing
from triptych.jobs.resume import resume
from triptych.settings import Limits


class SeesImages(NoModel):
    capabilities: ClassVar = {"vision": True}


CAPTION = CaptionJob(SeesImages(), Limits(), None, prompt=None, detail="auto", schema=None, max_tokens=8)
PARSE = ParseJob(NoModel(), Limits(), None, max_tokens=None, mode="auto")


def resumed(output, items, job=CAPTION, retry=False, **settings):
    """The folder and the listing, as a run has them before it starts Ray."""
    folder = JobFolder(str(output), job, settings, lambda: None)
    listing = Listing(folder, items)
    resume(folder, listing, retry)
    return folder, listing


def listed(output, path, job=CAPTION):
    return resumed(output, Inputs(job, str(output), 10**6).items([str(path)]), job)


def finish(folder, listing, results_of):
    """Stores results as the driver does, with no model. Returns the items that were left to do."""
    items = list(listing.remaining())
    for item in items:
        work = listing.find_work(item.source, item.version)
        fields = {name: getattr(item, name) for name in folder.job.input_schema().names} | {"status": "ok"}
        for result in [{"status": "failed", "error": item.fault}] if item.fault else results_of(item):
            if listing.add_result(work, fields | result):
                folder.commit(listing.output_rows(work, fields | result))
    return items


def triptych(*arguments, **options):
    result = subprocess.run([*TRIPTYCH, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result
