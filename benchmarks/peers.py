"""Timing a peer that lives in a Python of its own, in turns with ours."""

import contextlib
import json
import subprocess
import sys
import time

ANSWER = "seconds:"  # a peer may print other lines too


def seconds(work, count):
    """Processor time, of all threads."""
    started = time.process_time()
    work(count)
    return time.process_time() - started


def serve(work):
    """For each count that is read, do `work(count)`, and print the seconds that it took."""
    for line in sys.stdin:
        print(ANSWER, seconds(work, int(line)), flush=True)


@contextlib.contextmanager
def served(python, script, **request):
    """A function from a count to its seconds, in `script`, which waits in between."""
    command = [python, script, json.dumps(request)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def timed(count):
            print(count, file=peer.stdin, flush=True)
            for line in peer.stdout:
                if line.startswith(ANSWER):
                    return float(line.removeprefix(ANSWER))
            raise RuntimeError(f"{script} stopped under {python}.")

        yield timed
        peer.communicate()
