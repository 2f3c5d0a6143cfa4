"""The system's change events. Some get lost, so they are only ever a reason to look again."""

import os
from collections.abc import Callable
from pathlib import Path

import anyio
import watchfiles

from workers.logs import log

_STEP_MS = 100
_QUIET_MS = 1000
_RESTART_SECONDS = 1.0


async def follow_changes(folder: Path, avoid: Path, on_change: Callable[[], None]) -> None:
    """Call `on_change` when something in `folder` may have changed. Returns if the system has no events."""
    own_thread = anyio.CapacityLimiter(1)
    while True:
        try:
            await anyio.to_thread.run_sync(_follow, folder, avoid, on_change, limiter=own_thread)
        except (FileNotFoundError, RuntimeError) as error:  # the latter for a name that is not UTF-8
            log.debug("change events broke off", reason=str(error))
            on_change()
        except OSError as error:
            log.warning("no change events: polling instead", reason=str(error))
            return
        await anyio.sleep(_RESTART_SECONDS)


class _Cancellation:
    """A stop event for watchfiles that ends its thread when the task is cancelled."""

    def is_set(self) -> bool:
        anyio.from_thread.check_cancelled()
        return False


def _follow(given: Path, avoid: Path, on_change: Callable[[], None]) -> None:
    """Returns when the folder is no longer the one that is watched."""
    folder, ignored = os.path.realpath(given), os.path.realpath(avoid) + "/"
    watched, is_first = os.stat(folder), True
    for changes in watchfiles.watch(
        folder,
        watch_filter=lambda _, path: not f"{path}/".startswith(ignored),
        debounce=_QUIET_MS,
        step=_STEP_MS,
        rust_timeout=_QUIET_MS,
        yield_on_timeout=True,
        stop_event=_Cancellation(),
        force_polling=False,
        ignore_permission_denied=False,  # True hides every failure to watch, the used-up limit too
    ):
        if changes or is_first:  # the first look makes up for the time before the events began
            anyio.from_thread.run_sync(on_change)
        is_first = False
        if (watchfiles.Change.deleted, folder) in changes or not os.path.samestat(watched, os.stat(given)):
            return
