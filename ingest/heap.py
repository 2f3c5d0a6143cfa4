"""Keeps Python's garbage collector from walking a large graph again and again while it is being made."""

import gc
import threading

_OLDEST = 2
_postponed = threading.Lock()
_thresholds: list[tuple[int, int, int]] = []
"""While a collection is postponed: the program's own, and the raised ones."""


def postpone_full_collection(objects: int) -> None:
    """Let about so many new objects pass before the next full collection, unless one is postponed already.

    A full collection stops every thread, an event loop's too, and by default comes whenever the heap has
    grown by a quarter. Young garbage is collected as ever, and the thresholds return at the next full one.
    """
    young, middle, old = own = gc.get_threshold()
    if young and middle and _postponed.acquire(blocking=False):
        # It stays, since removing it during a collection would skip the next callback.
        if _restore not in gc.callbacks:
            gc.callbacks.append(_restore)
        raised = young, middle, old + gc.get_count()[_OLDEST] + objects // (young * middle)
        gc.set_threshold(*raised)
        _thresholds[:] = own, raised


def _restore(phase: str, collection: dict[str, int]) -> None:
    if _thresholds and collection["generation"] == _OLDEST:
        own, raised = _thresholds
        if gc.get_threshold() == raised:  # else the program has chosen others since
            gc.set_threshold(*own)
        _thresholds.clear()
        _postponed.release()
