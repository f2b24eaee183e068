import os

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ.pop("TRIPTYCH_API_KEY", None)

import pytest
import torch

# Triton reads this on import. Without a GPU, its kernels run in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {name: tiny.write(name, tmp_path_factory.mktemp(name)) for name in tiny.NAMES}
