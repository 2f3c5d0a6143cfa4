"""Lays out the body of a function as a person would: with few variables, nested calls and comments."""

import ast
import heapq
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from string import ascii_lowercase

from ingest.ir import Graph, Node, Value

_LONGEST_NESTED = 80
_LONGEST_LIST = 100
_LONGEST_LINE = 116
_LONGEST_TEXT = 80
_SECTION = re.compile(r".*?\d/|/?[^/]+/")
"""The start of a name such as /encoder/layer.0/attention/Add: up to a numbered part, or else its first."""


def statements(
    graph: Graph, expression_of: Callable[[Node], str], sources: dict[Value, str], taken: Collection[str]
) -> Iterator[str]:
    """The lines that compute a graph's nodes. No array outlives its last use, unless it is tiny.

    A short expression whose result only the next node reads is nested in that node's expression.
    `expression_of` looks up its operands in `sources`, which gets the variable or the nested expression of
    each result. The graph's outputs keep the names that they have there. No variable's name is in `taken`.
    """
    reads = Counter(value for node in graph.nodes for value in (*node.inputs, *node.captures))
    outputs, variables, comments = set(graph.outputs), _Variables(taken), _Comments()
    dead: list[Value] = []
    nested = False
    for node, following in itertools.zip_longest(graph.nodes, graph.nodes[1:]):
        expression = expression_of(node)
        if nested:
            expression = ast.unparse(ast.parse(expression))  # drops the brackets that are not needed
        used, results = (*node.inputs, *node.captures), [v for v in node.outputs if not v.is_omitted]
        reads.subtract(used)
        dead += [value for value in dict.fromkeys(used) if value in variables.held and not reads[value]]
        # Nesting would keep the dead alive for one more step.
        may_nest = len(expression) <= _LONGEST_NESTED and all(map(_is_tiny, dead))
        nested = may_nest and _only_feeds(node, following, reads) and results[0] not in outputs
        if nested:
            sources[results[0]] = f"({expression})"
            continue
        variables.release(dead)
        sources |= {value: variables.claim(value) for value in results if value not in outputs}
        targets = listed("_" if value.is_omitted else sources[value] for value in node.outputs)
        yield from comments.around(targets or "_", expression, results)
        variables.release(value for value in results if value not in outputs and not reads[value])
        if following and (stale := variables.to_delete()):
            yield f"del {', '.join(stale)}"
        dead = []


def _only_feeds(node: Node, following: Node | None, reads: Counter[Value]) -> bool:
    """Whether the node has one result, whose one use is as an input of the next."""
    if following is None or len(node.outputs) != 1 or node.outputs[0].is_omitted:
        return False
    return reads[node.outputs[0]] == 1 and node.outputs[0] in following.inputs


def _is_tiny(value: Value) -> bool:
    return value.kind in ("scalar", "shape")


class _Variables:
    """Hands out a, b, ... z, a1, b1 and so on, and takes each back once its value is dead."""

    def __init__(self, taken: Collection[str]) -> None:
        names = (f"{letter}{lap or ''}" for lap in itertools.count() for letter in ascii_lowercase)
        self._unused = enumerate(name for name in names if name not in taken)
        self._free: list[tuple[int, str]] = []
        self._stale: list[tuple[int, str]] = []  # free, but still bound to a dead array
        self.held: dict[Value, tuple[int, str]] = {}

    def claim(self, value: Value) -> str:
        """A stale variable if there is one, since assigning to it saves a `del`."""
        pool = self._stale or self._free
        self.held[value] = heapq.heappop(pool) if pool else next(self._unused)
        return self.held[value][1]

    def release(self, dead: Iterable[Value]) -> None:
        for value in dead:
            heapq.heappush(self._free if _is_tiny(value) else self._stale, self.held.pop(value))

    def to_delete(self) -> list[str]:
        """The stale variables, which now count as free."""
        stale, self._stale = sorted(self._stale), []
        for variable in stale:
            heapq.heappush(self._free, variable)
        return [name for _, name in stale]


class _Comments:
    """Gives each statement the model's name for its result, and the type where that changes."""

    def __init__(self) -> None:
        self._section = self._types = ""

    def around(self, targets: str, expression: str, results: list[Value]) -> Iterator[str]:
        section = found[0] if results and (found := _SECTION.match(results[0].name)) else ""
        if section != self._section:
            yield from ("", f"# {escaped(section)}") if section else ("",)
        names = escaped(", ".join(v.name.removeprefix(section).removesuffix("_output_0") for v in results))
        types = escaped(", ".join(str(value.type or "?") for value in results))
        is_repeated = (section, types) == (self._section, self._types)
        self._section, self._types = section, types
        comment = "# " + (types if names == targets else names if is_repeated else f"{names}: {types}")
        statement = f"({targets}) = {expression}" if "\n" in targets else f"{targets} = {expression}"
        line = f"{statement}  {comment}"
        yield from (line,) if len(line) <= _LONGEST_LINE else (comment, statement)


def listed(items: Iterable[str]) -> str:
    """What goes between brackets: the items on one line if they fit, and else on a line each."""
    items = [*items]
    if len(line := ", ".join(items)) <= _LONGEST_LIST or len(items) == 1:
        return line
    return "".join(f"\n    {item}," for item in items) + "\n"


def escaped(text: object) -> str:
    """A name or a type from the model, made safe and short enough for a comment."""
    safe = ascii(str(text or "?"))[1:-1]
    return safe if len(safe) <= _LONGEST_TEXT else f"{safe[:_LONGEST_TEXT]}..."
