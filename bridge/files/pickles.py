"""Reads a pickle as data. It is a small interpreter of its own, so nothing that a file names is imported or called.

With classes replaced, the standard one can still be made to overflow the stack or to allocate without bound.
"""

import collections
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bridge.errors import BridgeError

MAX_OPERATIONS = 20_000_000
MAX_DEPTH = 100

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
_SCALARS = (str, bytes, int, float, type(None))


@dataclass(eq=False, repr=False)
class StandIn:
    """Takes the place of a class, a function or an object, and holds what the file would have given it."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def fields_of(value: object) -> dict[Any, Any]:
    """The entries of a dict, or the attributes of an object."""
    if not isinstance(value, StandIn):
        return value if isinstance(value, dict) else {}
    parts = value.state if isinstance(value.state, tuple) else (value.state,)  # with __slots__ there are two
    return {key: x for part in (*parts, value.items) if isinstance(part, dict) for key, x in part.items()}


def read_pickle(content: bytes, build: Callable[[StandIn], object], load: Callable[[Any], object]) -> Any:
    """`build` gives the value of a call, and `load` that of a persistent id. Sets become lists."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}

    def pop_to_mark() -> list[Any]:
        nonlocal stack
        values, stack = stack, outer.pop()
        return values

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if count > MAX_OPERATIONS:
            raise BridgeError(f"The file's structure has more than {MAX_OPERATIONS:,} parts.")
        name = opcode.name
        match name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
                continue
            case "GET" | "BINGET" | "LONG_BINGET":
                value = memo[argument]  # type: ignore[index]
            case _ if name in _LITERALS:
                value = argument
            case _ if name in _CONSTANTS:
                value = _CONSTANTS[name]
            case "MARK":
                outer.append(stack)
                stack = []
                continue
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                value = tuple(pop_to_mark() if name == "TUPLE" else pop(int(name[-1])))
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                value = [] if name.startswith("EMPTY") else pop_to_mark()
            case "EMPTY_DICT" | "DICT":
                value = _with_items({}, [] if name == "EMPTY_DICT" else pop_to_mark())
            case "SETITEM" | "SETITEMS":
                flat = pop(2) if name == "SETITEM" else pop_to_mark()
                value = _with_items(stack.pop(), flat)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                more = pop(1) if name == "APPEND" else pop_to_mark()
                value = stack.pop()
                if isinstance(value, StandIn):
                    value.items.update(enumerate(more, len(value.items)))
                else:
                    value.extend(more)
            case "GLOBAL" | "STACK_GLOBAL":
                value = StandIn(".".join(str(argument).split(" ") if name == "GLOBAL" else pop(2))[:200])
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = pop(3 if name == "NEWOBJ_EX" else 2)
                if not isinstance(function, StandIn) or not isinstance(arguments, tuple):
                    raise ValueError("a call of something that is no function")
                value = build(StandIn(function.name, arguments))
            case "BUILD":
                value, state = pop(2)
                if isinstance(value, StandIn):  # the attributes of anything else, such as a state_dict's, are dropped
                    value.state = state
            case "BINPERSID":
                value = load(stack.pop())
            case "POP" | "POP_MARK":
                pop(1) if name == "POP" and stack else pop_to_mark()
                continue
            case "PROTO" | "FRAME" | "STOP":
                continue
            case _:
                raise ValueError(f"the operation {name}, which torch.save does not write")
        stack.append(value)
    (result,) = stack
    if any(depth > MAX_DEPTH for depth, _ in walk(result)):
        raise BridgeError(f"The file's structure is nested more than {MAX_DEPTH} deep.")
    return result


def walk(root: object) -> Iterator[tuple[int, Any]]:
    """Each container and object once, with its depth, the shallowest first."""
    queue, seen = collections.deque([(0, root)]), set()
    while queue:
        depth, value = queue.popleft()
        if isinstance(value, dict | list | tuple | StandIn) and id(value) not in seen:
            seen.add(id(value))
            yield depth, value
            inner = (value.arguments, value.state, value.items) if isinstance(value, StandIn) else value
            queue.extend((depth + 1, x) for x in ([*inner, *inner.values()] if isinstance(inner, dict) else inner))


def _with_items(target: object, flat: list[object]) -> Any:
    items = target.items if isinstance(target, StandIn) else target
    if not isinstance(items, dict):
        raise ValueError("an entry for something that is no dict")
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        # Hashing a nested tuple can take for ever, or overflow the interpreter's own stack.
        items[key if isinstance(key, _SCALARS) else StandIn("key", (key,))] = value
    return target
