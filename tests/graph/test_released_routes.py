"""The HTTP API against the routes and parameters of each release."""

from tests.released.conftest import released_lines
from tests.released.interface import breaks, http_lines


def test_the_released_routes_and_parameters_remain(graph):
    released = released_lines(http=True)
    assert {"http GET:/health", "http POST:/v1/ocr json pages"} < released
    assert breaks(released, http_lines(graph.http.get("/openapi.json").json())) == []
