"""How a command tells what it is doing."""


class Progress:
    """Silent. The terminal overrides it."""

    def step(self, text: str) -> None:
        """What is being done now."""

    def tick(self, text: str) -> None:
        """Like `step`, but too frequent for a log."""

    def note(self, text: str) -> None:
        """Something that the user should see at once."""
