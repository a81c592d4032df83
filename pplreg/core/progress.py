"""How a command tells what it is doing."""


class Progress:
    """Silent. The terminal overrides it."""

    def step(self, text: str) -> None:
        """What is being done now."""

    def tick(self, text: str) -> None:
        """Like `step`, but too frequent for a log."""

    def expect(self, cases: int, weight: float) -> None:
        """So many cases are about to be examined. `weight` is in proportion to the time that they take."""

    def advance(self, weight: float) -> None:
        """One of them is finished."""

    def note(self, text: str) -> None:
        """Something that the user should see at once."""
