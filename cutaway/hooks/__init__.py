"""Reads and edits activations at hook points, and replays blocks in any order. Depends on no model library."""

from cutaway.hooks.cache import Cache, RecordedRun
from cutaway.hooks.network import Network
from cutaway.hooks.replay import Variant
from cutaway.hooks.sites import Site

__all__ = ["Cache", "Network", "RecordedRun", "Site", "Variant"]
