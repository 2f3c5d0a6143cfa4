"""Unique names."""

import keyword
import re
from collections.abc import Iterable


class Names:
    """Hands out names that differ from each other and from those `taken`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._counts: dict[str, int] = {}

    def take_over(self, names: set[str]) -> None:
        """Count these as taken. The set is kept, since a copy of a large one is dear."""
        names |= self.taken
        self.taken = names

    def claim(self, wanted: str) -> str:
        """`wanted` if it is free, else `wanted` with a number."""
        name = wanted
        while name in self.taken:
            self._counts[wanted] = count = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{count}"
        self.taken.add(name)
        return name


def identifier(name: str) -> str:
    """`name` as an ASCII identifier that is no Python keyword. Different names may give the same one."""
    plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return f"v_{plain}" if not plain or plain[0].isdigit() or keyword.iskeyword(plain) else plain
