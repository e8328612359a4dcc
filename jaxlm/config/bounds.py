"""Number types that carry their allowed range."""

import re
from decimal import Decimal
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Lt, Predicate


def read_count(value: Any) -> Any:
    """A whole number that is written as rates are, such as 1e4 or 2.6e9. Anything else comes back as it is."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value):
        numerator, denominator = Decimal(value).as_integer_ratio()
        return numerator if denominator == 1 else value
    return value


class _WithExponent:
    """Has pydantic use `read_count`, without importing pydantic before it is needed."""

    def __get_pydantic_core_schema__(self, kind: object, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(read_count, handler(kind))


_EXPONENT = _WithExponent()

Count = Annotated[int, Ge(1), Le(10**15), _EXPONENT]
Natural = Annotated[int, Ge(0), Le(10**15), _EXPONENT]
Seed = Annotated[int, Ge(0), Lt(2**32), _EXPONENT]
# These lie well above any released model, and low enough that a slip of the finger is refused before it is built.
Depth = Annotated[int, Ge(1), Le(2**9), _EXPONENT]
Parts = Annotated[int, Ge(1), Le(2**12), _EXPONENT]
"""Of heads or experts."""
Width = Annotated[int, Ge(1), Le(2**18), _EXPONENT]
Rows = Annotated[int, Ge(1), Le(2**22), _EXPONENT]
"""Of a batch or a vocabulary."""
Length = Annotated[int, Ge(1), Le(2**25), _EXPONENT]
"""In tokens."""
Flag = Annotated[int, Ge(0), Le(1)]
Positive = Annotated[float, Gt(0)]
Minutes = Annotated[float, Gt(0), Le(10**7)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
Decay = Annotated[float, Ge(0), Lt(1)]
Mass = Annotated[float, Gt(0), Le(1)]
Split = Annotated[float, Gt(0), Lt(1)]


def whole_or_below_one(value: float) -> bool:
    return value < 1 or value == int(value)


Span = Annotated[float, Ge(0), Predicate(whole_or_below_one)]
"""A number of steps or, below 1, a fraction of them."""
