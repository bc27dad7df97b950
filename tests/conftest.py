import os

import pytest
from hypothesis import settings

settings.register_profile("pmoe", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("pmoe")

# Only the tests marked `gpu` use one, in processes of their own.
os.environ["DS_ACCELERATOR"] = "cpu"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")
