"""The C allocator, tuned for a process that handles one file of some megabytes after another."""

import ctypes

from mmserve.settings import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def reuse_freed_memory() -> None:
    """glibc would give each buffer back to the kernel, and fault the next one in page by page.

    That measured half of the front's time for a 12-megapixel photo.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 128 * MIB)
