"""A program that was written against a release keeps working. The lists are never edited to pass."""

from pathlib import Path

import pytest

from tests.surface.listing import surface

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    return surface(tmp_path_factory.mktemp("surface"))


def _split(signature):
    """The parameters that go by position, and the default of each that has a name, or None."""
    given = [each.partition("=") for each in signature[1:-1].split("; ") if each]
    names = [name for name, _, _ in given]
    starred = next((index for index, name in enumerate(names) if name[0] == "*"), len(names))
    return names[:starred], {name: default or None for name, _, default in given if name != "*"}


def satisfies(now, released):
    if not released or now == released:
        return True
    if released[0] != "(" or now[:1] != "(":
        return released == "required"
    (order, defaults), (old_order, old_defaults) = _split(now), _split(released)
    kept = all(name in defaults and old in (None, defaults[name]) for name, old in old_defaults.items())
    optional = all(name in old_defaults or name[0] == "*" or default for name, default in defaults.items())
    return order[: len(old_order)] == old_order and kept and optional


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        ("(a; b=1; c=2; *; d=None; e=3)", True),
        ("(a=0; b=1; d=None)", True),
        ("(a; c=2; b=1; *; d=None)", False),
        ("(a; *; b=1; d=None)", False),
        ("(a; b=2; *; d=None)", False),
        ("(a; b=1; *; d=None; e)", False),
        ("(a; b=1)", False),
        ("", False),
    ],
)
def test_a_signature_may_only_grow(now, holds):
    assert satisfies(now, "(a; b=1; *; d=None)") == holds


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_all_that_was_released_is_there(current, release):
    lines = (line.partition(" = ") for line in release.read_text().splitlines())
    promised = {thing: detail for thing, _, detail in lines}
    assert [thing for thing in promised if thing not in current] == []
    changed = {thing: (old, current[thing]) for thing, old in promised.items()}
    assert {thing: pair for thing, pair in changed.items() if not satisfies(pair[1], pair[0])} == {}
