"""A streamed answer, read on a thread of its own."""

import threading
from contextlib import closing

import httpx


class Reader:
    """A subclass keeps what it needs of each event, in `_take`."""

    def __init__(self, server, body, path="/generate"):
        self.error = None
        """The error event, or the exception with which the connection broke."""
        self._call, self._leaving = (server, body, path), False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def is_open(self):
        return self._thread.is_alive()

    def leave(self):
        self._leaving = True

    def _run(self):
        try:
            self._read()
        except (AssertionError, httpx.HTTPError) as error:
            self.error = error

    def _read(self):
        server, body, path = self._call
        with closing(server.events(body, path)) as events:
            for event in events:
                if self._leaving:
                    return
                if "error" in event:
                    self.error = event["error"]
                else:
                    self._take(event)
