"""Moves a release's stored files from one folder to another, as if they had been written there."""

import os

import pyarrow as pa
import pyarrow.parquet as pq

# The fixtures have this in place of the folder in which they were written.
PLACEHOLDER = "/FIXTURE"
MODIFIED = 1_700_000_000


def set_times(root):
    """A job records the modification times of its inputs and of its model's files, and Git does not keep them."""
    for path in (*root.glob("model/*"), *root.glob("inputs/**/*")):
        os.utime(path, (MODIFIED, MODIFIED))


def edit_rows(job_folder, edit):
    for part in job_folder.glob("data/*.parquet"):
        table = pq.read_table(part)
        rows = [edit(row) for row in table.to_pylist()]
        pq.write_table(pa.Table.from_pylist(rows, table.schema), part, compression="zstd")


def replace_paths(root, old, new):
    def edit(row):
        return {key: value.replace(old, new) if isinstance(value, str) else value for key, value in row.items()}

    for path in (root / "serve_config.yaml", *root.glob("jobs/*/job.json"), *root.glob("jobs/*/metadata.*")):
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    for job_folder in root.glob("jobs/*"):
        edit_rows(job_folder, edit)
