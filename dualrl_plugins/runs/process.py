"""Settings for the processes that are ours alone: the command's and a sweep's workers."""

import atexit
import gc


def collect_garbage_seldom() -> None:
    """Torch's modules are a great many lasting objects. Searching them doubles the time to start and exit."""
    gc.set_threshold(2000, 10, 1000)  # short-lived garbage is still found at once
    atexit.register(gc.freeze)
