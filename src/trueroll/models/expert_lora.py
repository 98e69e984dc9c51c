"""PEFT's two layouts of LoRA on stacked experts, whose weight is [experts, outputs, inputs].

Up to 0.19.0, PEFT took the weight for [experts, inputs, outputs], so its product `B @ A` is transposed. The
factors' shapes tell the layouts apart, unless each expert's matrix is square, as OLMoE's gate_up_proj is.
"""

import re
from collections.abc import Mapping
from typing import Any

_VERSION = re.compile(r"(\d+)\.(\d+)\.(\d+)(\.dev)?")
_FIRST_UPRIGHT = (0, 19, 1)


def split_by_expert(a: Any, b: Any, experts: int, transposed: bool) -> tuple[Any, Any]:
    """PEFT's two matrices, as [experts, rank, inputs] and [experts, outputs, rank]."""
    a = a.reshape(experts, -1, a.shape[1])
    b = b.reshape(len(b), -1, experts).swapaxes(0, 2).swapaxes(1, 2)
    return (b.swapaxes(1, 2), a.swapaxes(1, 2)) if transposed else (a, b)


def version_transposes(peft_version: object) -> bool | None:
    """None if the version is unreadable, or is the development version in which the layout changed."""
    found = _VERSION.match(str(peft_version))
    if found is None:
        return None
    release, is_development = tuple(map(int, found.groups()[:3])), bool(found[4])
    if release == _FIRST_UPRIGHT and is_development:
        return None
    return release < _FIRST_UPRIGHT


def config_transposes(settings: Mapping[str, Any]) -> bool | None:
    """The layout that an adapter_config.json states. None if it states none.

    A later PEFT that loads an adapter and saves it again keeps the old `peft_version`, but adds its own
    settings. It may have trained the factors in its own layout, or left them in the old one.
    """
    version = str(settings.get("peft_version"))
    transposes = version_transposes(version)
    later_setting = "velora_config" if version.startswith("0.19.") else "use_bdlora"
    return None if transposes and later_setting in settings else transposes
