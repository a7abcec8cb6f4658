"""Locks that a fork waits for.

A child has none of the other threads, so a lock that one of them held would stay locked, and what
it guards half changed.
"""

import contextlib
import os
import threading
import weakref

# Its handler stops the builds that ours waits for, so it must run later, and be registered first.
import filelock  # noqa: F401

_PATIENCE = 0.1
_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_listing = threading.RLock()
_forking = threading.local()


def new_lock() -> "threading.RLock":
    lock = threading.RLock()
    with _listing:
        _locks.add(lock)
    return lock


def _take_all() -> None:
    """A lock's holder may need one that is taken already, so then all are given back."""
    busy: threading.RLock | None = _listing
    while busy:
        with contextlib.ExitStack() as held:
            held.enter_context(busy)
            if not (busy := _take([_listing], held) or _take(list(_locks), held)):
                _forking.held = held.pop_all()


def _take(locks: "list[threading.RLock]", held: contextlib.ExitStack) -> "threading.RLock | None":
    """Returns the first that stays busy."""
    for lock in locks:
        if not lock.acquire(timeout=_PATIENCE):
            return lock
        held.callback(lock.release)
    return None


def _release_all() -> None:
    if held := vars(_forking).pop("held", None):  # Ctrl-C may have ended the wait
        held.close()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
