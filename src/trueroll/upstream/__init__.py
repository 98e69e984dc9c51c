"""Other inference servers as a Backend: their clients, what they are probed for, and the pool."""

from trueroll.upstream.balancer import PoolLimits
from trueroll.upstream.client import Client, Profile
from trueroll.upstream.connection import Connection, UnavailableError
from trueroll.upstream.pool import UpstreamPool
from trueroll.upstream.probe import KINDS, detect, probe
from trueroll.upstream.served import ServedModel

__all__ = [
    "KINDS",
    "Client",
    "Connection",
    "PoolLimits",
    "Profile",
    "ServedModel",
    "UnavailableError",
    "UpstreamPool",
    "detect",
    "probe",
]
