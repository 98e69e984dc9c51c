"""The types that every layer shares: one request, one result, one backend interface."""

from trueroll.core.backend import Backend, BackendInfo, BackendStats, PauseMode
from trueroll.core.errors import (
    BackendError,
    ContextLengthError,
    DataError,
    MissingExtraError,
    ModelError,
    OverloadedError,
    RequestError,
    TruerollError,
)
from trueroll.core.images import Image, ImageSpan, Prompt
from trueroll.core.mask import Mask
from trueroll.core.params import Convention, Grammar, LogprobsMode, SamplingParams
from trueroll.core.request import Request
from trueroll.core.result import Alternatives, Candidate, FinishReason, Sample, WeightSpan
from trueroll.core.routing import Routing

__all__ = [
    "Alternatives",
    "Backend",
    "BackendError",
    "BackendInfo",
    "BackendStats",
    "Candidate",
    "ContextLengthError",
    "Convention",
    "DataError",
    "FinishReason",
    "Grammar",
    "Image",
    "ImageSpan",
    "LogprobsMode",
    "Mask",
    "MissingExtraError",
    "ModelError",
    "OverloadedError",
    "PauseMode",
    "Prompt",
    "Request",
    "RequestError",
    "Routing",
    "Sample",
    "SamplingParams",
    "TruerollError",
    "WeightSpan",
]
