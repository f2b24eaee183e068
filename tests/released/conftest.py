import json
import shutil
from pathlib import Path

import pytest

from tests.released.folders import PLACEHOLDER, replace_paths, set_times

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.txt"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    """A copy of a release's files, as if the release had written them in this folder."""
    root = shutil.copytree(request.param, tmp_path.resolve() / "release")
    replace_paths(root, PLACEHOLDER, str(root))
    set_times(root)
    return root


@pytest.fixture
def expected(release):
    """What the release itself answered, when it ran the same work to its end."""
    return json.loads((release / "expected.json").read_text().replace(PLACEHOLDER, str(release)))


def released_lines(http):
    lines = {line for path in RELEASES for line in (path / "interface.txt").read_text().splitlines()}
    return {line for line in lines if line.startswith("http ") == http}


def as_released(current, released):
    """Returns `current` without the keys that were added since the release, so that the two can be compared."""
    if isinstance(current, dict) and isinstance(released, dict):
        return {key: as_released(value, released[key]) for key, value in current.items() if key in released}
    if isinstance(current, list) and isinstance(released, list) and len(current) == len(released):
        return list(map(as_released, current, released))
    return current
