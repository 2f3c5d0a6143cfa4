"""Chooses the aliases and tags for a model that was in the folder before the watcher started.

A watcher adds all such models again at each start. If it labelled them as new ones, it would undo a rollback.
"""

from ingest import Registry
from ingest.errors import printable
from ingest.registry.format.history import History
from ingest.registry.format.labels import LabelEvent, NewLabels
from workers.logs import log


def labels_still_due(
    registry: Registry, name: str, path: str, arrived: float, labels: NewLabels
) -> NewLabels:
    """Those of `labels` that nobody else has changed since the model at `path` `arrived`. This blocks."""
    history = registry.repository.history(name)
    later = [event for event in history.labels_if_sound().events() if event.time.timestamp() > arrived]
    last_moves = {event.alias: event for event in later}
    last_values = {key: value for event in later for key, value in event.tags.items()}
    held = [
        a for a in labels.aliases if a in last_moves and not _is_promotion_of(path, last_moves[a], history)
    ]
    for alias in held:
        log.info("an alias that has changed since the model arrived stays as it is", model=name, alias=alias)
    return NewLabels(
        tuple(alias for alias in labels.aliases if alias not in held),
        {key: value for key, value in labels.tags.items() if last_values.get(key, value) == value},
    )


def _is_promotion_of(path: str, event: LabelEvent, history: History) -> bool:
    """Whether the alias moved forward to a version of this source, as it does when the watcher moves it."""
    if event.action != "alias" or (event.previous or 0) > event.version:
        return False
    version = history.latest_if_sound([event.version])
    return version is not None and version.manifest.provenance.source == printable(path)
