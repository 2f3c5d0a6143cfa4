"""Gives a watched model its aliases and tags, but each only once.

A restarted watcher finds every model unchanged. Labelling those again would undo a rollback.
"""

from anyio import to_thread

from ingest import Pipeline, Registry, Result
from ingest.pipeline.call import OnEvent
from ingest.registry.format.labels import NewLabels
from ingest.sources.entries import Given


async def add_labelled(
    pipeline: Pipeline, labels: NewLabels, on_event: OnEvent | None, source: Given, name: str
) -> Result:
    """`pipeline.add`, without the labels that the latest version has had and lost, unless it is outdated."""
    latest, due = await to_thread.run_sync(_due, pipeline.registry, name, labels) if labels else (0, labels)
    result = await pipeline.add(source, name, on_event=on_event, aliases=due.aliases, tags=due.tags)
    if due != labels and result.version and result.version != latest:
        add_labels = pipeline.registry.backend.add_labels
        await to_thread.run_sync(add_labels, name, result.version, labels, pipeline.policy)
    return result


def _due(registry: Registry, name: str, labels: NewLabels) -> tuple[int, NewLabels]:
    """The model's latest version, and those of `labels` that nobody has taken from it."""
    history = registry.repository.history(name)
    if not (latest := history.latest_if_sound()):
        return 0, labels
    number, now = latest.manifest.version, history.labels_if_sound()
    given = [event for event in now.events() if event.version == number]
    lost_aliases = {event.alias for event in given} - {*now.aliases_of(number)}
    lost_tags = {pair for event in given for pair in event.tags.items()} - now.tags.get(number, {}).items()
    aliases = tuple(alias for alias in labels.aliases if alias not in lost_aliases)
    tags = {key: value for key, value in labels.tags.items() if (key, value) not in lost_tags}
    return number, NewLabels(aliases, tags)
