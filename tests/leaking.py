"""Whether repeating an action makes this process hold more of anything."""

import ctypes
import gc
import itertools
import sys
from pathlib import Path

# What may come and go however long the run. One malloc in each of 2,000 rounds is past the first.
SLACK = {"heap": 60_000, "objects": 300, "mapped": 4 << 20, "threads": 0, "files": 0}


class _Heap(ctypes.Structure):
    _fields_ = (
        ("other", ctypes.c_size_t * 7),
        ("used", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


def _held():
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4,096 names of attributes alive
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Heap
    lines = Path("/proc/self/status").read_text().splitlines()
    status = dict(line.split()[:2] for line in lines if line.startswith(("Vm", "Threads")))
    return {
        "heap": mallinfo().used,
        "objects": sys.getallocatedblocks(),
        "mapped": int(status["VmRSS:"]) * 1024,
        "threads": int(status["Threads:"]),
        "files": len(list(Path("/proc/self/fd").iterdir())),
    }


def assert_no_leak(action, rounds, settle=lambda: None, **slack):
    """`action` takes the round's number. Returns how many rounds ran.

    A tenth as many rounds come first, to fill caches. A table that earlier tests nearly filled may
    still be enlarged at any time, but a leak goes on, so growth is measured again if it is found.
    """
    numbers = itertools.count()

    def held_after(count):
        for number in itertools.islice(numbers, count):
            action(number)
        settle()
        return _held()

    held, grown = held_after(rounds // 10), SLACK | slack
    for _ in range(2):
        before, held = held, held_after(rounds)
        growth = {name: held[name] - before[name] for name in held}
        grown = {name: most for name, most in grown.items() if growth[name] > most}
        if not grown:
            return next(numbers)
    raise AssertionError(growth)
