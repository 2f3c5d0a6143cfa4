"""Puts into words which files were offered with the models, and not stored."""

from collections.abc import Callable, Iterator, Sequence

from ingest.errors import Code, ModelWarning, printable
from ingest.sources.selection import is_skipped

_NAMED = 10


def describe_left_out(files: Sequence[str], shown: Callable[[str], str], *, bundle: bool) -> Iterator[str]:
    """A line for each reason why some of `files` were left out. It names the first few, as `shown`."""
    others = (
        ("in no model's folder", "a folder that is added with --name is one bundle")
        if bundle
        else ("beside the models", "--bundle keeps a model's whole folder")
    )
    for skipped, (which, remedy) in {False: others, True: ("", "rename any that should be stored")}.items():
        if group := [file for file in files if is_skipped(file) == skipped]:
            noun = "file" if len(group) == 1 else "files"
            what = f"hidden or temporary {noun}" if skipped else f"{noun} {which}"
            names = [*dict.fromkeys(map(shown, group))]
            listed = ", ".join(names[:_NAMED]) + (", …" if names[_NAMED:] else "")
            yield printable(f"left out {len(group):,} {what} ({listed}): {remedy}")


def left_out_warnings(files: Sequence[str], folder: str, *, bundle: bool) -> list[ModelWarning]:
    """The warnings for a model that lacks these files, which they name by their paths from `folder`."""
    lines = describe_left_out(files, lambda file: file.removeprefix(f"{folder}/"), bundle=bundle)
    return [ModelWarning(Code.LEFT_OUT, line) for line in lines]
