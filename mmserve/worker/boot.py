"""What a keeper or a worker does before it is told to load: say how much memory it has."""

import torch
from triton.runtime.cache import triton_key

from mmserve.errors import StartupError
from mmserve.ipc.channel import Channel
from mmserve.ipc.messages import Boot, MemoryQuery, MemoryReport, Preload
from mmserve.ipc.signals import die_of_sent_signals
from mmserve.runner.device import measure_memory, select_device
from mmserve.settings import Settings


def await_boot(channel: Channel) -> tuple[Boot, list[int]]:
    die_of_sent_signals(channel)
    message, descriptors = channel.receive()
    while not isinstance(message, Boot):
        if isinstance(message, MemoryQuery):
            channel.send(report_memory(message.settings, message.seat))
        elif isinstance(message, Preload):
            _preload()
        message, descriptors = channel.receive()
    return message, descriptors


def _preload() -> None:
    """The slow parts of a start that take none of the GPU's memory."""
    torch.cuda.init()
    triton_key()  # before its first launch Triton hashes itself, for half a second


def report_memory(settings: Settings, seat: int) -> MemoryReport:
    """Seats go round the visible GPUs, unless --device names one."""
    name, sharers = settings.device, settings.seats
    if name in ("auto", "cuda") and (gpus := torch.cuda.device_count()):
        if gpus < settings.tp_size:
            raise StartupError(
                f"--tp-size {settings.tp_size} needs as many GPUs, but PyTorch sees {gpus}. "
                "For a test, --device cuda:0 puts all ranks on one"
            )
        name, sharers = f"cuda:{seat % gpus}", len(range(seat % gpus, settings.seats, gpus))
    device = select_device(name)
    allowed, free = measure_memory(settings, device)
    return MemoryReport(str(device), sharers, allowed, free)
