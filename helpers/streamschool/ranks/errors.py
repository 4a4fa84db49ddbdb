"""The error that a failed call raises."""


class RankError(RuntimeError):
    """A rank raised, died or ran out of time, or the ranks disagreed on a collective.

    `rank` is the rank at fault, if one is. A rank's own exception is the `__cause__`, if it can be pickled.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the ranks' side of the story, without the frames that waited for them."""
        return [f"\x1b[31mRankError\x1b[0m: {self}"]
