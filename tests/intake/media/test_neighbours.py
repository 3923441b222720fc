"""Slow, huge and abandoned images, each beside somebody else's small one."""

import asyncio
import base64
import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache
from ipaddress import ip_address
from itertools import count

import httpx
import psutil
import pytest
from PIL import Image

from mmserve.callers import Origin, Share
from mmserve.intake.media import fetcher
from mmserve.intake.media.cache import MediaCache, MediaFile
from mmserve.intake.media.decoders import DecoderPool
from mmserve.intake.media.image_jobs import Page
from mmserve.intake.quota import Lease, Quota
from mmserve.ipc.pool import Owner, _Process
from mmserve.settings import Settings
from mmserve_vision.cost import stated_pixels
from mmserve_vision.paging import Drawing
from tests.servers import generate_body, serve
from tests.vision.pdfs import numbered

SMALL, PHOTO, HUGE = (7, 5), (4000, 3000), (11300, 11300)
OWNER, _calls = Owner("", Share()), count()


@cache
def blank(size, format="PNG", mode="1", **options):
    file = io.BytesIO()
    Image.new(mode, size).save(file, format, **options)
    return file.getvalue()


@cache
def slow_jpeg():
    """Ordinary by its header, but its last scan comes again and again, which takes many minutes."""
    data = blank((4000, 4000), "JPEG", "L", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 20_000 + data[-2:]


@asynccontextmanager
async def open_pool(size=2, **settings):
    pool = DecoderPool(Settings(image_decoders=size, image_timeout=600, device="cuda", **settings))
    pool.start()
    try:
        async with asyncio.timeout(120):
            yield pool
    finally:
        await pool.close()


def decode(pool, data, share=None):
    """By default as a new call from the address that all others come from."""

    async def work():
        size, descriptor, _ = await pool.decode(data, Owner("", share or Share(call=next(_calls))))
        if descriptor:
            os.close(descriptor)
        return size

    return asyncio.create_task(work())


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def working(pool):
    """The processes that have used more CPU than a start takes."""
    return {pid for pid in pool.pids if psutil.Process(pid).cpu_times().user > 1}


def leave(jobs):
    assert all(job.cancel() for job in jobs)


@pytest.mark.parametrize("calls", [2, 20])
def test_slow_progressive_jpegs_hold_up_no_other_image_and_end_with_their_calls(calls):
    async def scenario():
        async with open_pool() as pool:
            slow = [decode(pool, slow_jpeg()) for _ in range(calls)]
            await until(lambda: len(working(pool)) == 2)
            assert await decode(pool, blank(SMALL)) == SMALL
            assert await decode(pool, blank(PHOTO)) == PHOTO
            stuck = working(pool)
            assert len(stuck) == 2
            leave(slow)
            await until(lambda: not any(map(psutil.pid_exists, stuck)))

    asyncio.run(scenario())


def test_images_that_hang_without_warning_give_way_also_when_every_lane_is_full(monkeypatch):
    async def scenario():
        async with open_pool(1, inject_fault=("hang:decoder:13",)) as pool:
            hung = [decode(pool, blank((13, 5))) for _ in range(4)]
            await asyncio.sleep(0)
            for _ in hung:
                assert await decode(pool, blank(SMALL)) == SMALL
            assert len(pool.pids) <= 3
            leave(hung)
            await until(lambda: len(pool.pids) == 1)

    monkeypatch.setattr("mmserve.ipc.pool._LEAST_PACE", 1)
    monkeypatch.setattr("mmserve.ipc.pool._SURPLUS_SECONDS", 1)
    asyncio.run(scenario())


def test_a_slow_video_holds_up_no_other_and_ends_with_its_call():
    def probe(videos, data):
        job, owner = videos.job((len(data),)), Owner("", Share(call=next(_calls)))
        return asyncio.create_task(videos.probe(job, data, owner))

    async def scenario():
        async with open_pool(1, video_decoders=1, video_timeout=600) as pool:
            slow = probe(pool.videos, slow_jpeg())
            await until(lambda: working(pool.videos))
            (stuck,) = working(pool.videos)
            assert (await probe(pool.videos, blank(SMALL))).size == SMALL
            leave([slow])
            await until(lambda: not psutil.pid_exists(stuck))

    asyncio.run(scenario())


def test_an_ordinary_disconnect_costs_no_process(monkeypatch):
    async def scenario():
        async with open_pool(1) as pool:
            await decode(pool, blank(SMALL))
            (pid,) = pool.pids
            os.kill(pid, signal.SIGSTOP)
            job = decode(pool, blank(SMALL))
            await asyncio.sleep(0.1)
            leave([job])
            os.kill(pid, signal.SIGCONT)
            assert await decode(pool, blank(SMALL)) == SMALL
            assert pid in pool.pids

    monkeypatch.setattr("mmserve.ipc.lanes._GRACE_SECONDS", 600)
    monkeypatch.setattr("mmserve.ipc.pool._LEAST_PACE", 0)
    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("size", "format", "at_once"), [(SMALL, "PNG", 3), (HUGE, "PNG", 1), (HUGE, "GIF", 1)]
)
def test_one_call_gets_every_process_unless_its_images_need_their_memory(
    size, format, at_once, monkeypatch
):
    async def watched(process, compose, *arguments):
        is_decoding = compose(0)[0].allowance.pixels >= size[0] * size[1]
        running.append(running[-1] + is_decoding)
        try:
            return await ask(process, compose, *arguments)
        finally:
            running.append(running[-1] - is_decoding)

    async def scenario():
        async with open_pool(3) as pool:
            jobs = [decode(pool, blank(size, format), Share()) for _ in range(3)]
            assert await asyncio.gather(*jobs) == [size] * 3

    running, ask = [0], _Process.ask
    monkeypatch.setattr(_Process, "ask", watched)
    asyncio.run(scenario())
    assert max(running) == at_once


def test_a_decoder_may_take_only_the_memory_that_its_image_needs():
    async def scenario():
        async with open_pool(1) as pool:
            job = decode(pool, slow_jpeg())
            await until(lambda: working(pool))
            limit, _ = psutil.Process(*working(pool)).rlimit(psutil.RLIMIT_DATA)
            assert limit < (1536 + 16 * os.cpu_count()) << 20
            leave([job])

    asyncio.run(scenario())


def test_a_size_is_read_from_a_header_and_from_no_part_of_one():
    for data in blank((30, 20)), blank((30, 20), "JPEG", "RGB", comment=b"x" * 99):
        assert {stated_pixels(data[:length]) for length in range(len(data))} == {0, 600}


@pytest.mark.parametrize("heavy", [Share("other"), Share(user="other"), Share(call=1)])
def test_pixels_are_dropped_from_the_share_that_holds_most(heavy, monkeypatch):
    async def scenario():
        async with open_pool(1) as pool:
            media = MediaCache(pool)
            large = [media.hold(MediaFile(bytes([n]), blank((100, 100)))) for n in range(4)]
            for file in large[:3]:
                await media.measure(file, Owner("", heavy))
            await media.measure(ours := media.hold(MediaFile(b"ours", blank(SMALL))), OWNER)
            await media.measure(large[3], Owner("", heavy))
            assert [bool(media.lend_if_new(file)) for file in (ours, *large)] == [1, 1, 1, 0, 0]

    monkeypatch.setattr("mmserve.intake.media.cache._PIXEL_BYTES", 3 * 30_000)
    asyncio.run(scenario())


def test_text_layers_are_remembered_within_a_bound(monkeypatch):
    async def scenario():
        async with open_pool(1) as pool:
            media, was_decoded = MediaCache(pool), []
            for number in 0, 1, 0, 2, 0, 1:
                page = Page(number, Drawing(SMALL))
                file = media.hold(MediaFile(bytes([number]), numbered(3), page=page))
                await media.measure(file, OWNER)
                assert file.text == f"Page {number + 1}"
                was_decoded.append(bool(media.lend_if_new(file)))
                media.release(file)
            assert was_decoded == [1, 1, 0, 1, 0, 1]

    monkeypatch.setattr("mmserve.intake.media.cache._KNOWN_CHARACTERS", 2 * len("Page 1"))
    asyncio.run(scenario())


@pytest.mark.parametrize("stalls_at", ["lookup", "download"])
def test_one_users_stalled_urls_leave_room_for_anothers(stalls_at, monkeypatch):
    async def resolve(host):
        if (host, stalls_at) == (b"slow.test", "lookup"):
            await asyncio.Event().wait()
        return [ip_address("127.0.0.1")]

    async def answer(request):
        if request.headers["host"] == "slow.test":
            await asyncio.Event().wait()
        return httpx.Response(200, stream=httpx.ByteStream(b"file"))

    async def scenario():
        downloads = fetcher.Fetcher(settings, resolve, lambda: httpx.MockTransport(answer))

        def fetch(user):
            lease = Lease(Quota(settings), Origin(user=user))
            return asyncio.create_task(downloads.fetch(f"http://{user}.test/", lease))

        stalled = [fetch("slow") for _ in range(40)]
        assert await asyncio.wait_for(fetch("quick"), 60) == b"file"
        leave(stalled)

    settings = Settings(allow_private_media_hosts=True, media_timeout=600)
    monkeypatch.setattr(fetcher, "_MAX_DOWNLOADS", 16)
    monkeypatch.setattr(fetcher, "MAX_LOOKUPS", 4 if stalls_at == "lookup" else 16)
    asyncio.run(scenario())


def test_ten_huge_pngs_hold_up_no_small_image_and_no_stream(checkpoint):
    def body(*files):
        urls = [base64.b64encode(file).decode() for file in files]
        return generate_body("<image>" * len(files), image_data=urls)

    sizes = [(HUGE[0], HUGE[1] - number) for number in range(10)]
    flags = "--image-decoders=2", "--image-timeout=600", f"--inject-fault=hang:decoder:{HUGE[0]}"
    with serve(checkpoint("llava"), *flags) as server, ThreadPoolExecutor() as threads:

        def largest():
            pids = server.info()["decoder_pids"]
            return max(psutil.Process(pid).memory_info().rss for pid in pids)

        before = largest()
        huge = threads.submit(server.post, body(*map(blank, sizes)))
        try:
            server.wait_for(lambda _: largest() > before + (256 << 20))
            for size in SMALL, PHOTO:
                assert server.post(body(blank(size))).status_code == 200
            *_, last = server.events(generate_body("Hello"))
            assert last["meta_info"]["completion_tokens"] == 8
            assert not huge.done()
        finally:
            server.process.kill()
