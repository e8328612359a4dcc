"""Has each source read on from one stage to the next, whatever it is mixed with."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlm.config import DataConfig
from jaxlm.data.identity import fingerprint_source
from jaxlm.data.order import Mixture, SourceOrder
from jaxlm.data.sources import Sources


class Mixtures:
    """The sources of each training data that a run has had, by that data's fingerprint."""

    def __init__(self, stored: Mapping[str, Sequence[Sequence[Any]]]) -> None:
        self.orders = {data: [SourceOrder(*order) for order in orders] for data, orders in stored.items()}

    def add(self, data: str, sources: Sources, config: DataConfig, seed: int) -> Sources:
        """Returns the sources in the run's order."""
        if data not in self.orders:
            known = {order.fingerprint: order for orders in self.orders.values() for order in orders}
            copies: collections.Counter[str] = collections.Counter()
            self.orders[data] = []
            for source in sources.train:
                content = fingerprint_source(source, config)
                copies[content] += 1
                new = source.order._replace(fingerprint=f"{content}-{copies[content]}", shard_seed=seed)
                self.orders[data].append(known.get(new.fingerprint, new)._replace(weight=new.weight))
        return sources.in_order(self.orders[data])


def count_rows_elsewhere(
    mixtures: Mapping[str, Sequence[SourceOrder]], data: str, positions: Mapping[str, int]
) -> dict[str, int]:
    """How many rows each source has given to the mixtures besides `data`, by its fingerprint."""
    rows: collections.Counter[str] = collections.Counter()
    for other, orders in mixtures.items():
        if other != data and positions.get(other):
            counts = Mixture([order.weight for order in orders]).counts(positions[other])
            rows.update({order.fingerprint: count for order, count in zip(orders, counts, strict=True)})
    return rows
