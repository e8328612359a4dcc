"""Number types that carry their allowed range."""

from typing import Annotated

from annotated_types import Ge, Gt, Le, Lt, Predicate

Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
Seed = Annotated[int, Ge(0), Lt(2**32)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
Decay = Annotated[float, Ge(0), Lt(1)]
Mass = Annotated[float, Gt(0), Le(1)]
Split = Annotated[float, Gt(0), Lt(1)]


def whole_or_below_one(value: float) -> bool:
    return value < 1 or value == int(value)


Span = Annotated[float, Ge(0), Predicate(whole_or_below_one)]
"""A number of steps or, below 1, a fraction of them."""
