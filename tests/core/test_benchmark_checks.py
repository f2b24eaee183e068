import pytest

from benchmarks.checks import passes

PAGE = """# A **bold** start

| City | People |
|---|---|
| Oslo | 0.7 |

<table><tr><th colspan="2">Size</th></tr><tr><td>3</td><td>4</td></tr></table>

$$e ^ { i \\pi } = - 1$$ 12"""


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ({"type": "present", "text": "A bold start"}, True),
        ({"type": "present", "text": "a Bold"}, False),
        ({"type": "present", "text": "a Bold", "case_sensitive": False}, True),
        ({"type": "absent", "text": "12", "last_n": 5}, False),
        ({"type": "absent", "text": "12", "first_n": 5}, True),
        ({"type": "order", "before": "start", "after": "Oslo"}, True),
        ({"type": "order", "before": "Oslo", "after": "start"}, False),
        ({"type": "order", "before": "Bergen", "after": "start"}, False),
        ({"type": "table", "cell": "0.7", "up": "People", "left_heading": "Oslo"}, True),
        ({"type": "table", "cell": "0.7", "top_heading": "City"}, False),
        ({"type": "table", "cell": "4", "top_heading": "Size", "left": "3"}, True),
        ({"type": "math", "math": "e^{i\\pi}=-1"}, True),
        ({"type": "math", "math": "e^{i\\pi}=1"}, False),
    ],
)
def test_a_check_passes_only_where_the_page_has_it(check, expected):
    assert passes(check, PAGE) == expected
