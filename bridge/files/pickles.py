"""Reads a pickle as plain data, without importing or calling anything that it names.

This is a small pickle interpreter. Restricting the classes of Python's own `Unpickler` would not be enough, because a
file can still make it overflow the stack or allocate without bound.
"""

import collections
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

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
    """An inert placeholder for a pickled class, function or object. It holds the data that the file had for it."""

    name: str
    """The dotted name of the class or function, such as `argparse.Namespace`."""
    arguments: tuple[Any, ...] = ()
    """The arguments with which it would have been called."""
    state: Any = None
    """What `__setstate__` would have received, which is usually the object's attributes."""
    items: dict[Any, Any] = field(default_factory=dict)
    """The entries of an object that acts as a dict or a list."""

    def __repr__(self) -> str:
        return f"<{self.name}>"


def read_pickle(content: bytes, build: Callable[[StandIn], object], load: Callable[[Any], object]) -> Any:
    """Returns the value in a pickle, with sets as lists.

    Args:
        content: The pickle.
        build: Returns the value to use for a call of a class or function, which it receives as a `StandIn`.
        load: Returns the value to use for a persistent id. torch refers to its storages by those.
    """
    machine = _Machine(build, load)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if count > MAX_OPERATIONS:
            raise BridgeError(f"The file's pickle has more than {MAX_OPERATIONS:,} operations.")
        machine.execute(opcode.name, argument)
    (result,) = machine.stack
    if any(depth > MAX_DEPTH for depth, _ in walk(result)):
        raise BridgeError(f"The file's content is nested more than {MAX_DEPTH} levels deep.")
    return result


def fields_of(value: object) -> dict[Any, Any]:
    """Returns the entries of a dict or the attributes of a `StandIn`. Any other value has no fields."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, StandIn):
        return {}
    # The state of an object with __slots__ is a pair of dicts.
    states = value.state if isinstance(value.state, tuple) else (value.state,)
    fields: dict[Any, Any] = {}
    for part in (*states, value.items):
        if isinstance(part, dict):
            fields.update(part)
    return fields


def scalar(value: object) -> Any:
    """Converts a stored setting to a Python number, bool or string. Returns None if it is none of those.

    For example, `torch.tensor(3)` and the YAML text "3" both give 3.
    """
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return value
    if isinstance(value, int | float) and abs(value) < 2**62:
        return value
    return None


def walk(root: object) -> Iterator[tuple[int, Any]]:
    """Yields each container and `StandIn` under `root` once, with its depth, breadth first."""
    queue = collections.deque([(0, root)])
    seen = set()
    while queue:
        depth, value = queue.popleft()
        if not isinstance(value, dict | list | tuple | StandIn) or id(value) in seen:
            continue
        seen.add(id(value))
        yield depth, value
        if isinstance(value, StandIn):
            children = [value.arguments, value.state, value.items]
        elif isinstance(value, dict):
            children = [*value.keys(), *value.values()]
        else:
            children = list(value)
        queue.extend((depth + 1, child) for child in children)


class _Machine:
    """The stack machine of the pickle format. The `pickletools` module documents each opcode."""

    def __init__(self, build: Callable[[StandIn], object], load: Callable[[Any], object]) -> None:
        self.stack: list[Any] = []
        self._stacks_before_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._build = build
        self._load = load

    def execute(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._stacks_before_marks.append(self.stack)
                self.stack = []
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._evaluate(opcode, argument)  # this may replace self.stack, so it must come first
                self.stack.append(value)

    def _evaluate(self, opcode: str, argument: Any) -> Any:
        """Pops an opcode's operands, and returns the value to push."""
        if opcode in _LITERALS:
            return argument
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._pop_to_mark()
            case "EMPTY_DICT":
                return {}
            case "DICT":
                return _set_items({}, self._pop_to_mark())
            case "SETITEM" | "SETITEMS":
                keys_and_values = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                return _set_items(self.stack.pop(), keys_and_values)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                return _append(self.stack.pop(), values)
            case "GLOBAL" | "STACK_GLOBAL":
                module_and_name = str(argument).split(" ") if opcode == "GLOBAL" else self._pop(2)
                return StandIn(".".join(module_and_name)[:200])
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._pop(3 if opcode == "NEWOBJ_EX" else 2)
                if not isinstance(function, StandIn) or not isinstance(arguments, tuple):
                    raise ValueError("it calls something that is not a function")
                return self._build(StandIn(function.name, arguments))
            case "BUILD":
                target, state = self._pop(2)
                if isinstance(target, StandIn):  # other attributes, such as a state_dict's _metadata, are dropped
                    target.state = state
                return target
            case "BINPERSID":
                return self._load(self.stack.pop())
        raise ValueError(f"it uses the opcode {opcode}, which torch.save does not write")

    def _pop(self, count: int) -> list[Any]:
        """Pops `count` values, and returns them in the order in which they were pushed."""
        if len(self.stack) < count:
            raise ValueError("an opcode lacks its operands")
        values = self.stack[-count:]
        del self.stack[-count:]
        return values

    def _pop_to_mark(self) -> list[Any]:
        values = self.stack
        self.stack = self._stacks_before_marks.pop()
        return values


def _append(target: Any, values: list[Any]) -> Any:
    if isinstance(target, StandIn):
        target.items.update(enumerate(values, start=len(target.items)))
    else:
        target.extend(values)
    return target


def _set_items(target: object, keys_and_values: list[object]) -> Any:
    items = target.items if isinstance(target, StandIn) else target
    if not isinstance(items, dict):
        raise ValueError("it sets an entry of something that is not a dict")
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if not isinstance(key, _SCALARS):
            # Hashing a nested tuple can take exponential time or overflow the C stack. A StandIn hashes by identity.
            key = StandIn("key", (key,))
        items[key] = value
    return target
