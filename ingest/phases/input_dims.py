"""What the names of the inputs' dims mean: a size of its own, nothing, or an expression of the others."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from ingest.errors import Code, IngestError
from ingest.ir import Dim, Expr, Type, Value, dims
from ingest.ir.names import Names, identifier

_PLACEHOLDER = re.compile(r"[\W\d_]*|none|null|unk|unknown|dynamic|any", re.IGNORECASE)
_ONE_MORE = re.compile(r"past_(\w*sequence_length) \+ 1")
_LONGEST_EXPRESSION = 200
_LARGEST_SIZE = (1 << 63) - 1
_OPERATORS: dict[type, Callable[[Any, Any], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Dim]] = {"min": dims.minimum, "max": dims.maximum, "mod": operator.mod}


class InputDims:
    """The dims of one model's inputs, with the sizes that the caller has fixed."""

    def __init__(self, written: Iterable[Type | None], sizes: Mapping[str, int]) -> None:
        given = (dim.args[0] for kind in written if kind for dim in kind.dims() if isinstance(dim, Expr))
        self.names = Names(given)
        self.written = frozenset(self.names.taken)
        self.meanings: dict[Expr, Dim] = {}
        """What the source says that some dims equal. Nothing makes a caller keep to it."""
        self._sizes = sizes
        self._shared = {name for name in self.names.taken if not _PLACEHOLDER.fullmatch(name)}

    def read(self, owner: str, axis: int, name: str) -> Dim:
        """The dim that the input `owner` calls `name`."""
        if name not in self._shared and name not in self._sizes:
            name = self.names.claim(f"{identifier(owner)}_dim{axis}")
            self._shared.add(name)
        meaning = self.meaning(name)
        if isinstance(meaning, int):
            return meaning
        if meaning is not None and meaning is not dims.symbol(name):
            self.meanings[dims.symbol(name)] = meaning
        return dims.symbol(name)

    def keep_only(self, inputs: Iterable[Value]) -> None:
        """Forget the dims that none of these inputs has, and what they meant for the others."""
        left = {dim for value in inputs if value.type for dim in value.type.dims() if isinstance(dim, Expr)}
        self._shared = {dim.args[0] for dim in left if dim.kind == "symbol"}
        self.meanings = {
            dim: meant
            for dim, meant in self.meanings.items()
            if dim in left and all(name in self._shared for _, name in getattr(meant, "leaves", ()))
        }

    def meaning(self, name: str) -> Dim | None:
        """The size that a dim of this name has by the source's word, if the inputs determine it."""
        if name in self._sizes:
            return self._sizes[name]
        # optimum names a mask's length after a step of one token, also where a step may have several.
        is_misnamed = (found := _ONE_MORE.fullmatch(name)) is not None and found[1] in self._shared
        if is_misnamed or (expression := read_expression(name, self._shared)) is None:
            return dims.symbol(name) if name in self._shared else None
        try:
            size = dims.evaluate(expression, self._sizes)
        except ZeroDivisionError:
            size = -1
        if isinstance(size, Expr) or 0 <= size <= _LARGEST_SIZE:
            return size
        if name in self._shared:
            raise IngestError(Code.INVALID_OPTION, f"the given dims leave the dim {name!r} no valid size")
        return None


def read_expression(text: str, names: Container[str]) -> Expr | None:
    """`text` as arithmetic on `names`, in Python's or SymPy's spelling."""

    def value(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(int(number)):
                return int(number)
            case ast.Name() | ast.Attribute() if (name := ast.unparse(node)) in names:
                return dims.symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(ast.Name("floor"), [ast.BinOp(left, ast.Div(), right)], []):
                return value(left) // value(right)
            case ast.Call(ast.Name("ceil" | "ceiling"), [ast.BinOp(left, ast.Div(), right)], []):
                return -(-value(left) // value(right))
            case ast.Call(ast.Name(function), [left, right], []) if function.lower() in _FUNCTIONS:
                return _FUNCTIONS[function.lower()](value(left), value(right))
        raise ValueError(text)

    # Python's parser warns of odd literals, which no expression needs.
    if len(text) > _LONGEST_EXPRESSION or re.search(r"[^\w.,+\-*/%() ]|\b\d+\.?[^\W\d]", text):
        return None
    try:
        found = value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
    return found if isinstance(found, Expr) else None
