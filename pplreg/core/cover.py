"""Few of many offers that together reach all that any does."""

from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, TypeVar

Offer = TypeVar("Offer")


def greedy_cover(
    offers: Mapping[Offer, Set[object]], merit: Callable[[Offer, int], Any] = lambda _, adds: adds
) -> Iterator[Offer]:
    """`merit` ranks an offer by how many goals it would add. Of equals, the first is taken."""
    left = {offer: goals for offer, goals in offers.items() if goals}
    while left:
        yield (best := max(left, key=lambda offer: merit(offer, len(left[offer]))))
        left = {offer: rest for offer, goals in left.items() if (rest := goals - left[best])}
