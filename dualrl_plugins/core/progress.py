"""The progress bar."""

import threading

from tqdm import tqdm


class ProgressBar(tqdm):
    """tqdm with a lock for threads alone.

    Its own lock is a named semaphore, even for a hidden bar. That starts a process to track the
    semaphore, which warns of a leak whenever ours is killed.
    """


ProgressBar.set_lock(threading.RLock())
