"""Finds, among the files that a user chose, the data files that each model names. It never guesses."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from posixpath import basename, dirname, join, normpath
from typing import NamedTuple

from workers.service.schema import ChosenFile, UploadGroup


class _Place(NamedTuple):
    """Where a file is, or where a model expects one. Several models may expect the same place."""

    step: int
    path: str


class _Rule(NamedTuple):
    """A file whose path is `eligible` fits the places that have its `key`."""

    eligible: Callable[[str], bool]
    key: Callable[[_Place], Hashable]


# The strongest evidence comes first. A file dialog gives no folders, so its files can fit only by their name.
_RULES = (
    _Rule(lambda path: True, lambda place: place),
    _Rule(lambda path: "/" in path, lambda place: place.path),
    _Rule(lambda path: "/" not in path, lambda place: (place.step, basename(place.path))),
    _Rule(lambda path: "/" not in path, lambda place: basename(place.path)),
)


def _place(model: ChosenFile, location: str) -> _Place | None:
    """None for a location outside the model's folder."""
    if location.startswith("/") or ".." in location.split("/"):
        return None
    return _Place(model.step, normpath(join(dirname(model.path), location)))


def _can_share(models: list[str], place: _Place, file: ChosenFile, has_namesake: bool) -> bool:
    """Whether the models at these paths, which all expect `place`, surely mean the same file.

    Models in no folder may have been dragged together from several, each with a data file of its own. They
    count as neighbours only if the file came with them, and no spare file has its name.
    """
    if len(models) == 1:
        return True
    if len(set(models)) < len(models):
        return False
    came_along = _Place(file.step, file.path) == place
    return all("/" in model for model in models) or (came_along and not has_namesake)


class DataFileMatcher:
    """Pairs places with files, rule by rule. A pair is made only if neither of the two has another fit.

    `files` are by their index in the request, and `models` are the indices of those that will be uploaded.
    """

    def __init__(self, files: Mapping[int, ChosenFile], models: Iterable[int]) -> None:
        self._files = files
        self._found: dict[_Place, int] = {}
        self._ambiguous: set[_Place] = set()
        self.contested: set[int] = set()
        """The files that fit an ambiguous place."""
        claimants: dict[_Place, list[str]] = defaultdict(list)
        for model in (files[index] for index in models):
            for place in filter(None, {_place(model, location) for location in model.locations}):
                claimants[place].append(model.path)
        free = dict(files)
        self._pair(set(claimants), free)
        spare: dict[str, list[int]] = defaultdict(list)
        for index, file in free.items():
            spare[basename(file.path)].append(index)
        doubted = [
            place
            for place, index in self._found.items()
            if not _can_share(claimants[place], place, files[index], basename(place.path) in spare)
        ]
        self._ambiguous.update(doubted)
        self.contested.update(self._found[place] for place in doubted)
        for name in {basename(place.path) for place in doubted}:
            self.contested.update(spare[name])

    def _pair(self, unfilled: set[_Place], free: dict[int, ChosenFile]) -> None:
        """Apply the rules. What one of them fits is taken out of `unfilled` and `free`."""
        for eligible, key in _RULES:
            fits: dict[Hashable, tuple[list[_Place], list[int]]] = defaultdict(lambda: ([], []))
            for place in unfilled:
                fits[key(place)][0].append(place)
            for index, file in free.items():
                if eligible(file.path):
                    fits[key(_Place(file.step, file.path))][1].append(index)
            for places, indices in filter(all, fits.values()):
                if len(places) == len(indices) == 1:
                    self._found[places[0]] = indices[0]
                else:
                    self._ambiguous.update(places)
                    self.contested.update(indices)
                unfilled.difference_update(places)
                for index in indices:
                    del free[index]

    def add_to(self, upload: UploadGroup, path: str, model: int) -> None:
        """Adds the data files of the model that is the member `path` of `upload`, or notes why it cannot."""
        for location in self._files[model].locations:
            if (place := _place(self._files[model], location)) is None:
                upload.outside.append(location)
            elif place in self._ambiguous:
                upload.ambiguous.append(location)
            elif (index := self._found.get(place, model)) == model:
                upload.missing.append(location)
            else:
                upload.members[normpath(join(dirname(path), location))] = index
