"""`guarded`, which gives any program the endings of a pmoe job."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pmoe.engine.runtime.rendezvous import world_size
from pmoe.engine.runtime.watchdog import Ending, Job, ending_of, meet_and_watch, say
from pmoe.errors import UserError

EARLY_SECONDS = 20
"""How long a rank that fails before the ranks have met waits to tell them."""


@contextmanager
def guarded(on_ranks: bool = True) -> Iterator[None]:
    """Wraps a whole program. If that fails on any rank, rank 0 says why, once, and all ranks exit.

    `on_ranks` says that the program is one that joins its launcher's ranks.
    """
    Job.guarded, ending = True, Ending(0)
    try:
        yield
    except BaseException as error:
        ending = ending_of(error)
    if ending.code and on_ranks and not Job.tried_to_meet and world_size() > 1:
        with suppress(UserError, ValueError):
            meet_and_watch(EARLY_SECONDS)
    Job.guarded = False
    if Job.watchdog:
        from torch.distributed import destroy_process_group

        Job.watchdog.finish(ending)
        destroy_process_group()
    elif ending.code:
        say(ending.text)
        sys.exit(ending.code)
