"""A trainer's store. Nothing here touches torch.distributed's global state.

torch's TCPStore carries plain bytes, and no object collective is used, so nothing is unpickled.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trueroll.control.operations import Rendezvous


def open_store(where: Rendezvous, device_type: str) -> Any:
    """Where the trainer's group keeps its keys."""
    timeout = timedelta(seconds=where.timeout)
    store: Any = dist.TCPStore(where.host, where.port, where.world_size, is_master=False, timeout=timeout)
    if not where.stateless:
        # SGLang's clients add the first prefix, and torch adds the rest.
        for prefix in (where.name, f"{where.name}/", f"{device_type}/"):
            store = dist.PrefixStore(prefix, store)
    return store
