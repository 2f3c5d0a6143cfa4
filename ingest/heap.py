"""Keeps Python's garbage collector from walking a large graph again and again while it is being made."""

import gc
import threading

_OLDEST = 2
_postponed = threading.Lock()


def postpone_full_collection(objects: int) -> None:
    """Let about so many new objects pass before the next full collection, unless one is postponed already.

    A full collection stops every thread, an event loop's too, and by default comes whenever the heap has
    grown by a quarter. Young garbage is collected as ever, and the next full collection ends the exception.
    """
    young, middle, old = gc.get_threshold()
    if not (young and middle and _postponed.acquire(blocking=False)):
        return
    raised = young, middle, old + gc.get_count()[_OLDEST] + objects // (young * middle)

    def restore(phase: str, collection: dict[str, int]) -> None:
        if phase == "stop" and collection["generation"] == _OLDEST:
            gc.callbacks.remove(restore)
            if gc.get_threshold() == raised:  # else the program has chosen its own since
                gc.set_threshold(young, middle, old)
            _postponed.release()

    gc.set_threshold(*raised)
    gc.callbacks.append(restore)
