"""Other inference servers as a Backend: their clients, what they are probed for, and the pool."""

from trueroll.gateway.pool.backend import UpstreamPool
from trueroll.gateway.pool.balancer import PoolLimits
from trueroll.gateway.served import ServedModel, model_served_at
