"""KVStore waits for ever on a dead peer, so a worker has to watch its own waits."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: float | None = None
        threading.Thread(target=self._watch, name="lmbucket-watchdog", daemon=True).start()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._since = time.monotonic()
        try:
            yield
        finally:
            self._since = None

    def _watch(self) -> None:
        while True:
            time.sleep(min(1.0, self._seconds / 4))
            since = self._since
            if since is not None and time.monotonic() - since > self._seconds:
                log.error(
                    "lmbucket: waited %g s for the other processes of this job; one has probably "
                    "died. End the rest and start the job again to resume it, or raise "
                    "--worker-timeout",
                    self._seconds,
                )
                os._exit(2)  # the waiting thread cannot be interrupted
