"""A request's JSON body. Its limits are checked on the bytes, which costs far less than to parse them."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import orjson
from starlette.requests import Request

from trueroll.core import RequestError
from trueroll.protocols.wire import LONGEST_LIST, Json, StatusError
from trueroll.server.settings import Limits

_BLOCK = 2**18  # Bytes that stay in the CPU's cache while each mark is counted.
_NO_BRACKET_OR_QUOTE = bytes(set(range(256)) - set(b'[]{}"'))
_PROMPT_IDS = re.compile(rb'"(input_ids|token_ids)"\s*:\s*\[')
_ESCAPED = re.compile(rb'\\[\\"]')
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As int8.


async def read_json(http: Request, limits: Limits) -> Json:
    body = await read_bytes(http, limits.body_bytes)
    most = {"{": limits.objects, "[": limits.arrays, ":": limits.keys, '"': limits.quotes, ",": limits.values}
    # A small body cannot pass these limits, but its brackets also tell whether it can nest too deep.
    counts = _count(body, [mark for mark in most if len(body) > most[mark] or mark in "{["])
    for mark, count in counts.items():
        if count > most[mark]:
            raise StatusError(413, f"The body has over {most[mark]} {mark!r}; split the request.")
    openings = counts["{"] + counts["["]
    if openings > limits.nesting and _depth(body, openings) > limits.nesting:
        raise RequestError(f"The body nests over {limits.nesting} levels deep; flatten it.")
    if counts[","] >= LONGEST_LIST:
        _check_prompt_ids(body)
    try:
        data = orjson.loads(body.removeprefix(codecs.BOM_UTF8) or b"{}")
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The body cannot be read as JSON: {error}. Send one object, in UTF-8.") from None
    if not isinstance(data, dict):
        raise RequestError("The body is not a JSON object; send one.")
    return data


async def read_bytes(http: Request, limit: int) -> bytes:
    too_large = f"The body is over {limit} bytes; split the request, or raise --max-body-mb."
    if int(http.headers.get("content-length", 0)) > limit:
        raise StatusError(413, too_large)
    body = io.BytesIO()
    async for chunk in http.stream():
        body.write(chunk)
        if body.tell() > limit:
            raise StatusError(413, too_large)
    return body.getvalue()


def _count(body: bytes, marks: Sequence[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    codes = np.frombuffer(body, np.uint8)
    for start in range(0, len(body), _BLOCK):
        for mark in marks:
            counts[mark] += int(np.count_nonzero(codes[start : start + _BLOCK] == ord(mark)))
    return counts


def _check_prompt_ids(body: bytes) -> None:
    """The schema has this limit too, but sees it only once millions of ids have become objects."""
    if found := _PROMPT_IDS.search(body):
        members = body[found.end() : body.find(b"]", found.end())]
        only_scalars = not any(mark in members for mark in (b"[", b"{", b'"'))
        if only_scalars and _count(members, ",")[","] >= LONGEST_LIST:
            name = found[1].decode()
            raise RequestError(f"{name}: List should have at most {LONGEST_LIST} items; shorten it.", name)


def _depth(body: bytes, openings: int) -> int:
    """How deep valid JSON nests. `openings` is at least the number of its opening brackets."""
    # Either way, only the quotes that begin or end a string are left. The first is quicker for ordinary text.
    if _count(body, "\\")["\\"] * 32 < len(body):
        body = _ESCAPED.sub(b"", body)
    else:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = body.translate(_DEPTH_CHANGES, delete=_NO_BRACKET_OR_QUOTE)
    marks = marks.replace(b'""', b"")  # Most strings hold no bracket, and need not be split off.
    outside_strings = b"".join(marks.split(b'"')[::2])
    return int(np.frombuffer(outside_strings[: 2 * openings], np.int8).cumsum().max(initial=0))
