"""What the fork server imports, once, for all the ranks that tests start."""

import gc

import hypothesis  # noqa: F401
import pytest  # noqa: F401
import timm  # noqa: F401

# An optimizer imports it when it is made, which takes seconds.
import torch._dynamo  # noqa: F401

import pmoe.data.shards.prepare
import pmoe.engine.training.job
import pmoe.studies.report.page  # noqa: F401

# DeepSpeed collects garbage each time that it starts, and would go through all of the above.
gc.freeze()
