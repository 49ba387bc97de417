"""What happens at a record that cannot be read."""

from lmbucket.errors import LmbucketError, log

_MOST_NAMED = 5


class BadRecords:
    """Counts bad records if it `skips`, and otherwise raises at the first.

    `skips` is None for a job that offers no such choice.
    """

    def __init__(self, skips: bool | None = None, *, is_quiet: bool = False) -> None:
        self.skips = skips
        self.count = 0
        self._is_quiet = is_quiet

    def meet(self, error: LmbucketError) -> None:
        if self.skips is None:
            raise error
        if not self.skips:
            raise LmbucketError(
                f"{error} (--skip-bad-records goes on past such records)"
            ) from error
        self.count += 1
        if self.count <= _MOST_NAMED and not self._is_quiet:
            log.warning("warning: skipped %s", error)

    def conclude(self, source: object) -> None:
        if self.count and not self._is_quiet:
            log.warning("warning: bad records skipped in %s: %s", source, f"{self.count:,}")
