"""How a server is set up, and the limits that it enforces."""

import ipaddress
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int = 64 * 2**20
    nesting: int = 100
    containers: int = 2**20  # Objects and arrays in one body: each costs far more memory than its two bytes.
    n: int = 4096
    samples_per_call: int = 16384  # Prompts times n.
    queued_samples: int = 65536  # Running or waiting, over all calls.
    stop_strings: int = 256
    stop_length: int = 4096
    mask_ids: int = 2**25  # In one reply.
    alternatives: int = 2**22  # Logprobs of ids other than the chosen ones, in one reply.


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    served_model_names: tuple[str, ...] = ()  # Empty: the backend's own name.
    api_key: str | None = field(default=None, repr=False)
    return_sampling_mask: bool = False
    incremental_streaming_output: bool = False
    recording: bool = False
    limits: Limits = Limits()

    @property
    def loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
