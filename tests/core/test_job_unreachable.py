"""A list with dead links is finished, and an outage stops the job early."""

import pytest

from graphs.jobs.unreachable import UnreachableUrls
from triptych.errors import JobError


def down(number):
    return {"source": f"https://example.org/{number}?token=secret", "error": "network: the URL answered with HTTP 503."}


def test_only_an_unbroken_run_of_unreachable_urls_stops_the_job_early():
    urls = UnreachableUrls(skip=False)
    assert all(urls.holds_back(down(number)) for number in range(199))
    assert not urls.holds_back({"source": "/a.jpg", "error": None})
    assert all(urls.holds_back(down(number)) for number in range(199, 398))
    with pytest.raises(JobError, match=r"399 of the URLs, such as 'https://example.org/0': .* HTTP 503\. What was"):
        urls.holds_back(down(398))
