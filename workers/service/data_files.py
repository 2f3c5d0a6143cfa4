"""Finds, among the files that a user chose, the data files that each model names. It never guesses."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from posixpath import basename, dirname, join, normpath
from typing import NamedTuple

from workers.service.schema import ChosenFile, UploadGroup


class _Place(NamedTuple):
    """Where a file is, or where a model expects one. Models that expect the same place share its file."""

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
        expected = (_place(files[index], location) for index in models for location in files[index].locations)
        unfilled, free = set(filter(None, expected)), dict(files)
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
