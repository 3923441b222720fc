"""Chats about images, streamed through whatever stands before the servers."""

import threading
import time
from contextlib import closing, contextmanager, suppress

import httpx
import psutil

from tests.api.traffic import CHAT, NO_POISON, chat_body, image_part
from tests.checkpoints import picture
from tests.recovery.rig import wait_until
from tests.servers import data_url

_TRIES = 4
CHATS = [
    chat_body(image_part(data_url(picture(40 + 9 * i, 60))), "What?", max_tokens=300)
    | NO_POISON
    | {"ignore_eos": True}
    for i in range(4)
]


class Stream:
    """What a client sees: text, then a finish reason and [DONE], or else an error."""

    def __init__(self, front, body):
        self.text, self.id, self.finish_reason, self.error = "", None, None, None
        self._leaving = False
        self._thread = threading.Thread(target=self._read, args=(front, body), daemon=True)
        self._thread.start()

    @property
    def is_open(self):
        return self._thread.is_alive()

    def leave(self):
        self._leaving = True

    def _read(self, front, body):
        try:
            with closing(front.events(body, CHAT)) as events:
                for event in events:
                    if self._leaving:
                        return
                    if "error" in event:
                        self.error = event["error"]
                        continue
                    (choice,) = event["choices"]
                    self.text += choice["delta"].get("content") or ""
                    self.id, self.finish_reason = event["id"], choice["finish_reason"]
        except (AssertionError, httpx.HTTPError) as error:
            self.error = error


def answer(front, body):
    response = front.post(body, CHAT)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@contextmanager
def held_streams(front, worker_pids, bodies=CHATS):
    """Streams that stand still in mid-answer. After the block they run to their ends."""
    workers = list(map(psutil.Process, worker_pids))
    for _ in range(_TRIES):
        try:
            _tell(workers, psutil.Process.suspend)
            streams = [_begun(front, worker_pids, body) for body in bodies]
            assert not any(stream.error for stream in streams), [each.error for each in streams]
            # On a busy machine a nudge can last so long that an answer ends. Then start again.
            if are_held := all(stream.is_open for stream in streams):
                yield streams
        finally:
            _tell(workers, psutil.Process.resume)
        wait_until(lambda streams=streams: not any(stream.is_open for stream in streams))
        if are_held:
            return
    raise AssertionError("answers kept ending before all had begun")


def _begun(front, worker_pids, body):
    stream = Stream(front, body)
    nudge(worker_pids, until=lambda: stream.id or not stream.is_open)
    return stream


def nudge(worker_pids, until):
    """Runs stopped workers for moments, with pauses in which a token can reach the client."""
    workers = list(map(psutil.Process, worker_pids))

    def step():
        _tell(workers, psutil.Process.resume)
        time.sleep(0.003)
        _tell(workers, psutil.Process.suspend)
        time.sleep(0.2)
        return until()

    wait_until(step)


def assert_whole(streams, answers):
    seen = [(stream.text, stream.finish_reason, stream.error) for stream in streams]
    assert seen == [(text, "length", None) for text in answers]


def cut_short(streams, answers):
    """The errors of those that did not finish, which got a true beginning. The rest are whole."""
    errors = []
    for stream, text in zip(streams, answers, strict=True):
        if stream.error:
            assert text.startswith(stream.text) and stream.finish_reason is None
            errors.append(stream.error)
        else:
            assert_whole([stream], [text])
    return errors


def _tell(workers, order):
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            order(worker)
