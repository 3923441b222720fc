"""The pool of real decoders, at moments that are hard to hit through a server."""

import asyncio
import errno
import io
import os
import resource
import signal
import socket
import sys
from contextlib import asynccontextmanager

import pytest
from PIL import Image

from mmserve.callers import Share
from mmserve.errors import Unavailable
from mmserve.intake.media.decoders import DecoderPool
from mmserve.ipc.pool import Owner
from mmserve.settings import Settings

SIZE = (7, 5)


@asynccontextmanager
async def open_pool(**settings):
    pool = DecoderPool(Settings(image_decoders=1, **settings))
    pool.start()
    try:
        yield pool
    finally:
        await pool.close()


async def decode(pool):
    file = io.BytesIO()
    Image.new("RGB", SIZE).save(file, "PNG")
    size, descriptor, _ = await pool.decode(file.getvalue(), Owner("request", Share()))
    os.close(descriptor)
    return size


async def stall(pool):
    """Returns a job that its stopped decoder cannot finish."""
    os.kill(*pool.pids, signal.SIGSTOP)
    job = asyncio.create_task(decode(pool))
    await asyncio.sleep(0.1)
    return job


def test_an_image_is_not_blamed_for_a_decoder_that_is_killed_over_it():
    async def scenario():
        async with open_pool() as pool:
            await decode(pool)
            job = await stall(pool)
            os.kill(*pool.pids, signal.SIGKILL)
            assert await job == SIZE
            assert len(pool.pids) == 1

    asyncio.run(scenario())


def test_the_time_that_a_decoder_takes_to_start_is_not_the_images():
    async def scenario():
        async with open_pool(image_timeout=1) as pool:
            job = await stall(pool)
            await asyncio.sleep(1.1)
            os.kill(*pool.pids, signal.SIGCONT)
            assert await job == SIZE

    asyncio.run(scenario())


def test_decoders_that_cannot_start_are_the_servers_fault(monkeypatch):
    async def scenario():
        async with open_pool() as pool:
            with pytest.raises(Unavailable, match="no image decoder starts"):
                await decode(pool)
            monkeypatch.undo()
            assert await decode(pool) == SIZE

    monkeypatch.setattr(sys, "executable", "/bin/false")
    asyncio.run(scenario())


def test_pixels_that_find_no_free_descriptor_are_the_servers_fault():
    async def scenario():
        async with open_pool() as pool:
            await decode(pool)
            (pid,), job = pool.pids, await stall(pool)
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
                os.kill(pid, signal.SIGCONT)
                with pytest.raises(Unavailable, match="too many open files"):
                    await job
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert await decode(pool) == SIZE

    asyncio.run(scenario())


def test_a_decoder_that_a_job_cannot_be_sent_to_is_replaced(monkeypatch):
    def refuse_once(*_):
        monkeypatch.undo()
        raise OSError(errno.ETOOMANYREFS, "too many descriptors in flight")

    async def scenario():
        async with open_pool() as pool:
            await decode(pool)
            before = pool.pids
            monkeypatch.setattr(socket, "send_fds", refuse_once)
            assert await decode(pool) == SIZE
            assert len(pool.pids) == 1 and pool.pids != before

    asyncio.run(scenario())


def test_closing_fails_the_images_that_wait_and_starts_no_more_decoders():
    async def scenario():
        async with open_pool() as pool:
            await decode(pool)
            jobs = [await stall(pool), asyncio.create_task(decode(pool))]
        for job in jobs:
            with pytest.raises(Unavailable, match="shutting down"):
                await job
        assert pool.pids == []

    asyncio.run(scenario())
