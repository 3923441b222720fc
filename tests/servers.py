"""Real server processes for the tests, and the plainest ways to talk to them."""

import base64
import io
import json
import os
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from mmserve.launcher import launch
from tests.forking import launch_forked

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 8}


def read_metrics(text):
    """Each sample's value by its name, or by its name and its labels' values, less the model's."""
    families = text_string_to_metric_families(text)
    samples = (sample for family in families for sample in family.samples)
    values = Counter()
    for sample in samples:
        labels = [value for name, value in sample.labels.items() if name != "model_name"]
        values[(sample.name, *labels) if labels else sample.name] = sample.value
    return values


class Server:
    def __init__(self, launched, log_path, api_key=None):
        self.url, self.process = launched
        self._log_path = log_path
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=180,
            trust_env=False,
            limits=httpx.Limits(max_connections=None),
        )

    @property
    def log(self):
        return self._log_path.read_text()

    @cached_property
    def model_type(self):
        return self.http.get("/model_info").json()["model_type"]

    def info(self):
        return self.http.get("/server_info").json()

    def metrics(self):
        return read_metrics(self.http.get("/metrics").text)

    def post(self, body, path="/generate"):
        """The raw response. Unlike httpx's encoder, this one lets NaN and surrogates through."""
        return self.http.post(path, content=json.dumps(body))

    def generate(self, text=None, images=(), sampling=None, **fields):
        response = self.post(generate_body(text, images, sampling, **fields))
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, body, path="/generate"):
        """The events of a stream, as they arrive."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in lines_of(response):
                if line == "data: [DONE]":
                    return
                if line:
                    yield json.loads(line.removeprefix("data: "))
        raise AssertionError("the stream ended without [DONE]")

    def wait_for(self, condition, seconds=60):
        """Returns /server_info once it meets the condition."""
        deadline = time.monotonic() + seconds
        while not condition(info := self.info()):
            assert time.monotonic() < deadline, f"{info}\n{self.log}"
            time.sleep(0.02)
        return info

    def assert_everything_came_back(self):
        held = (
            *("live_requests", "live_request_bytes", "running_requests", "waiting_requests"),
            *("kv_pages_in_use", "image_tiles_in_use"),
        )
        self.wait_for(lambda info: not any(info[name] for name in held), seconds=20)


@contextmanager
def serve(model, *flags, device="cpu", standby=False, env=None, api_key=None, forked=True):
    """Without a standby there are two processes fewer to start. `forked` spares their imports."""
    flags = [f"--model-path={model}", f"--device={device}", *map(str, flags)]
    flags.append("--allowed-media-domains=none.invalid")  # no URL is fetched, whatever a test sends
    assert not (forked and api_key)
    if not standby:
        flags.append("--no-standby")
    with tempfile.NamedTemporaryFile("w", suffix=".log") as log:
        try:
            start = launch_forked(flags, log, env) if forked else launch(flags, log, env, api_key)
            with start as launched:
                server = Server(launched, Path(log.name), api_key)
                with server.http:
                    yield server
        finally:
            print(Path(log.name).read_text())


def signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def lines_of(response):
    """httpx's own lines also end at U+2028 and the like, which a JSON string may hold."""
    rest = ""
    for text in response.iter_text():
        *lines, rest = (rest + text).split("\n")
        yield from lines


def generate_body(text=None, images=(), sampling=None, **fields):
    body = {"text": text, "sampling_params": GREEDY | (sampling or {})}
    if images:
        body["image_data"] = [data_url(image) for image in images]
    return body | fields


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
