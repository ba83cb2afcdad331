"""Python's cycle collector, tuned for a process that is ours. A library must leave it alone."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

YOUNG_OBJECTS = 20_000  # at the default of 700, a few dozen calls in flight set off a collection, and survive it
OLDER_EVERY = 1  # collections are that much rarer, so at the default of 10 old garbage would pile up


@contextmanager
def starting_up() -> Iterator[None]:
    """What is made in here lasts as long as the process, so no collection looks at it, now or later."""
    gc.disable()
    gc.set_threshold(YOUNG_OBJECTS, OLDER_EVERY, OLDER_EVERY)  # before the user's file runs, which may set its own
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
