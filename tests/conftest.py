import os

import pytest
import torch
from hypothesis import settings

from tests.server import server  # noqa: F401  A fixture.

settings.register_profile("pmoe", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("pmoe")

# Only the tests marked `gpu` use one, in processes of their own.
os.environ["DS_ACCELERATOR"] = "cpu"
# The models are tiny, and idle threads would spin against the ranks that tests start.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
