import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.nodes.rack import Rack, environment


@pytest.fixture(scope="package")
def rack(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment(tmp_path_factory.mktemp("home")).items():
            patch.setenv(name, value)
        with closing(Rack()) as rack:
            yield rack


@contextmanager
def repeating(*requests):
    """Each in a thread of its own, again and again. It is given a count, and its failure is the test's."""
    enough = threading.Event()

    def repeat(request):
        for count in range(100_000):
            if enough.is_set():
                return
            request(count)

    with ThreadPoolExecutor(len(requests)) as pool:
        loops = [pool.submit(repeat, request) for request in requests]
        try:
            yield loops
        finally:
            enough.set()
    for loop in loops:
        loop.result()
