"""A child's limit on its own memory. A few bytes of header can ask a codec for any amount."""

import resource
from pathlib import Path


def memory_in_use() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize()


def limit_memory(size: int) -> None:
    """Beyond it, allocations fail."""
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    most = size if ceiling == resource.RLIM_INFINITY else min(size, ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (most, ceiling))
