"""The corpus scorer accepts any dialect of Markdown, and notices each kind of mistake."""

import pytest

from benchmarks.corpus.scores import score

ROWS = [["Item", "Amount"], ["Bolt, 2⅜ in", "1,204.50"], ["Hinge", "87.00"]]
CELLS = [{"text": text, "row": r, "column": c} for r, row in enumerate(ROWS) for c, text in enumerate(row)]
TRUTH = {
    "header": "Harbour Notes",
    "footer": "Page 7",
    "blocks": [
        {"type": "heading", "text": "Coastal survey", "label": "3.1"},
        {"type": "fields", "text": "Order no.\t5521\nTerms\tNet 30"},
        {"type": "paragraph", "text": "The field covers 40 m2 of the shore."},
        {"type": "formula", "text": "y = b2", "tex": "y = b^2", "label": "(4)"},
        {"type": "item", "text": "Check the valve", "label": "1."},
        {"type": "table", "text": "", "cells": CELLS},
    ],
}
PARTS = [
    "# Coastal survey",
    "Order no. 5521\nTerms Net 30",
    "The field covers 40 m² of the shore.",
    "1. Check the valve",
    "| Item | Amount |\n|---|--:|\n| Bolt, 2⅜ in | 1,204.50 |\n| Hinge | 87.00 |",
]
MARKDOWN = "\n\n".join(PARTS)
PERFECT = {"text": 1, "order": 1, "table_cells": 1, "headings": 1}
PERFECT |= {"numbers": 9, "numbers_kept": 9, "numbers_invented": 0}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# Coastal survey", "Harbour Notes\n\n### **3.1 Coastal survey**"),
        ("m²", "m<sup>2</sup>"),
        ("m²", "m$^{2}$"),
        ("the shore.", "[the _shore_](https://example.com/99)\\.\n\n![image](p88.png)\n\nyb 2 (4)"),
        ("1. Check", "9) Check"),
        ("Bolt, 2⅜ in", "Bolt,<br>2 3/8 in"),
        (PARTS[1], "| Order no. | 5521 |\n|-|-|\n| Terms | Net 30 |"),
    ],
)
def test_dialects_score_alike(old, new):
    assert score(TRUTH, MARKDOWN.replace(old, new)) == PERFECT


def test_no_output_scores_nothing():
    assert score(TRUTH, "") == dict.fromkeys(PERFECT, 0) | {"numbers": 9}


def test_swapped_blocks_cost_only_order():
    swapped = "\n\n".join(PARTS[index] for index in (0, 1, 3, 2, 4))
    assert score(TRUTH, swapped) == PERFECT | {"order": 0.75}


def test_a_changed_number_is_lost_and_invented():
    scores = score(TRUTH, MARKDOWN.replace("2⅜", "23/8"))
    assert (scores["numbers_kept"], scores["numbers_invented"]) == (7, 1)


def test_a_table_as_plain_text_costs_only_cells():
    assert score(TRUTH, MARKDOWN.replace("|", " ")) == PERFECT | {"table_cells": 0}


def test_spans_may_be_html_or_repeated_cells():
    cells = [
        {"text": "Site", "row": 0, "column": 0, "rowspan": 2},
        {"text": "Cost", "row": 0, "column": 1, "colspan": 2},
        {"text": "Low", "row": 1, "column": 1},
        {"text": "High", "row": 1, "column": 2},
    ]
    truth = {"blocks": [{"type": "table", "text": "", "cells": cells}]}
    html = '<table><tr><th rowspan="2">Site</th><th colspan=2>Cost</th></tr><tr><td>Low</td><td>High</td></tr></table>'
    assert score(truth, html)["table_cells"] == 1
    assert score(truth, "|Site|Cost|Cost|\n|-|-|-|\n|Site|Low|High|")["table_cells"] == 1
    assert score(truth, html.replace(' rowspan="2"', ""))["table_cells"] < 1
