"""Every released name still exists. The HTTP API's names are checked on a served graph, in tests/graph."""

import pytest

from tests.released.conftest import released_lines
from tests.released.interface import breaks, code_lines


def test_the_released_functions_flags_keys_and_metrics_remain():
    released = released_lines(http=False)
    assert {"command caption --retry-failed", "config limits max_pages", "python graphs.jobs:parse column"} < released
    assert breaks(released, code_lines()) == []


@pytest.mark.parametrize(
    ("removed", "added", "is_break"),
    [
        ({"command parse --model"}, set(), True),
        ({"config models * engine =vllm"}, set(), True),
        (set(), {"command parse --model required"}, True),
        (set(), {"config limits new", "config limits new required"}, True),
        ({"command parse --output required"}, set(), False),
        (set(), {"config new", "config new key", "config new key required"}, False),
    ],
)
def test_removing_or_requiring_a_name_is_a_break_and_adding_one_is_not(removed, added, is_break):
    released = released_lines(http=False)
    assert bool(breaks(released, released - removed | added)) == is_break
