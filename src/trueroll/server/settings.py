"""How a server is set up, and the limits that it enforces."""

import ipaddress
from dataclasses import dataclass, field

from trueroll.control.operations import Collective
from trueroll.vision import ImageLimits


@dataclass(frozen=True, kw_only=True)
class Limits:
    header_bytes: int = 2**20
    body_bytes: int = 64 * 2**20
    forwarded_bytes: int = 2**30  # Of a JSON body that a gateway passes on: it may hold tensors.
    nesting: int = 100
    # In one body. Parsed, each costs far more than its few bytes, so their punctuation is counted first.
    objects: int = 2**18
    arrays: int = 2**18
    keys: int = 2**20
    quotes: int = 2**22
    values: int = 2**23
    n: int = 4096
    samples_per_call: int = 16384  # Prompts times n.
    prompt_tokens: int = 2**26  # In one call, times n: a reply may repeat the prompt for each sample.
    listed_ids: int = 2**23  # In one call's biases and lists of ids, times the prompts that they apply to.
    queued_samples: int = 65536  # Running or waiting, over all calls.
    unread_seconds: float = 300  # For which a client may read nothing of a reply that is waiting for it.
    stop_strings: int = 256
    stop_length: int = 4096
    mask_ids: int = 2**25  # In one reply.
    alternatives: int = 2**22  # Logprobs other than those of the sampled ids, in one reply.


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    served_model_names: tuple[str, ...] = ()  # Empty: the backend's own name.
    api_key: str | None = field(default=None, repr=False)
    trust_network: bool = False  # Without a key, other hosts may change the weights as this one may.
    return_sampling_mask: bool = False
    incremental_streaming_output: bool = False
    recording: bool = False
    allow_upstream_code: bool = False  # Whether a gateway passes on calls that can run code there.
    weight_transfer_backend: Collective | None = None  # For vLLM's routes, whose requests name none.
    # Only reported, to trainers that compare /server_info with their own arguments.
    enable_memory_saver: bool = False
    base_gpu_id: int = 0
    limits: Limits = Limits()
    image_limits: ImageLimits = field(default_factory=ImageLimits)

    @property
    def loopback(self) -> bool:
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
