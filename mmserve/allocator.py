"""The C allocator and the garbage collector, tuned for a server's processes."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def reuse_freed_memory() -> None:
    """glibc would give each buffer back to the kernel, and fault the next one in page by page.

    That measured half of the front's time for a 12-megapixel photo.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 16 << 20)
    mallopt(_M_TRIM_THRESHOLD, 128 << 20)


@contextmanager
def importing() -> Iterator[None]:
    """Modules are never garbage, and searching them for it is a quarter of PyTorch's import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
