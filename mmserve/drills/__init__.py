"""Faults on purpose, and the drill that runs each of them under load."""

from mmserve.drills.faults import Fault, fail_on_host, parse_faults

__all__ = ["Fault", "fail_on_host", "parse_faults"]
