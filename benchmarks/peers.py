"""Timing a peer that lives in a Python of its own, in turns with ours."""

import contextlib
import json
import subprocess
import sys
import time


def seconds(work, count):
    """Processor time, of all threads."""
    started = time.process_time()
    work(count)
    return time.process_time() - started


def serve(work):
    """For each count that is read, do `work(count)`, and print the seconds that it took."""
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            spent = seconds(work, int(line))
        print(spent, flush=True)


@contextlib.contextmanager
def served(python, script, **request):
    """A function from a count to its seconds, in `script`, which waits in between."""
    command = [python, script, json.dumps(request)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def timed(count):
            print(count, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield timed
