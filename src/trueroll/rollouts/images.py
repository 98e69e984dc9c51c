"""Images in rows: the parts of items that hold them, and the spans that place them among a prompt's ids.

A row holds an image where NeMo Gym expects it, as a data URL in an item. A turn's spans name it by its
SHA-256. Only an image that no item holds, as one that a task gave by its path, has its bytes in a span.
"""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

from trueroll.core import DataError, Image, ImageSpan, RequestError
from trueroll.core.items import Json
from trueroll.core.parts import embedded_image, image_source, is_image_part

SPANS_KEY = "prompt_images"  # Beside `prompt_token_ids`.

# An item's place in its list, the key of its parts, and the part's place; None if that key holds one part.
PartPlace = tuple[int, str, int | None]


@dataclass(frozen=True)
class StoredUrl:
    """Stands for a data URL until its row is written, so that a store's images are read one at a time."""

    head: str  # Up to the comma.
    digest: str
    load: Callable[[str], Image] = field(repr=False, compare=False)

    def text(self) -> str:
        return self.head + encoded(self.load(self.digest))


def encoded(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def held_image(part: Json) -> Image | None:
    """None unless the part holds a whole data URL."""
    return _embedded(image_source(part))


def _embedded(url: object) -> Image | None:
    try:
        return embedded_image(url, "a row")
    except RequestError:
        return None


def placed_parts(items: Sequence[Json]) -> Iterator[tuple[PartPlace, Json]]:
    """Each image part with its place, in the order in which the model reads them."""
    for place, item in enumerate(items):
        for key in ("content", "output", "outputs"):
            parts = item.get(key)
            if isinstance(parts, list):
                yield from (((place, key, at), part) for at, part in enumerate(parts) if is_image_part(part))
            elif isinstance(parts, dict) and is_image_part(parts):
                yield (place, key, None), parts


def with_parts(items: Sequence[Json], parts: Iterable[tuple[PartPlace, Json]]) -> list[Json]:
    """The items with these parts in place of their own. The given items are not changed."""
    changed = list(items)
    for (place, key, index), part in parts:
        if changed[place] is items[place]:
            changed[place] = dict(items[place])
        if index is None:
            changed[place][key] = part
            continue
        if changed[place][key] is items[place][key]:
            changed[place][key] = list(items[place][key])
        changed[place][key][index] = part
    return changed


def with_data_urls(items: Sequence[Json]) -> list[Json]:
    """The items with the text of each `StoredUrl`."""
    stored = ((place, part, part.get("image_url")) for place, part in placed_parts(items))
    filled = (
        (place, part | {"image_url": url.text()}) for place, part, url in stored if isinstance(url, StoredUrl)
    )
    return with_parts(items, filled)


def held_digests(items: Sequence[Json]) -> set[str]:
    """Of the images whose bytes the items hold."""
    digests = set()
    for _, part in placed_parts(items):
        if isinstance(url := part.get("image_url"), StoredUrl):
            digests.add(url.digest)
        elif image := held_image(part):
            digests.add(image.digest)
    return digests


def check_spans(spans: Sequence[ImageSpan], prompt_length: int) -> None:
    edges = [0, *(edge for span in spans for edge in (span.start, span.end)), prompt_length]
    is_ordered = all(before <= after for before, after in pairwise(edges))
    if not is_ordered or any(span.start == span.end for span in spans):
        raise DataError("the spans of a turn's images are empty, overlap, or lie outside its prompt")


class StoredSpan(NamedTuple):
    """An `ImageSpan` without its image's bytes."""

    digest: str
    start: int
    end: int
    pixels_digest: str | None

    @classmethod
    def of(cls, span: ImageSpan) -> Self:
        return cls(span.image.digest, span.start, span.end, span.pixels_digest)

    def to_json(self) -> Json:
        return {
            "sha256": self.digest,
            "start": self.start,
            "end": self.end,
            "pixels_digest": self.pixels_digest,
        }


class RowImages:
    """The images of one row. Its items are decoded only once a span asks for an image."""

    def __init__(self, items: Sequence[Json]) -> None:
        self._items = items
        self._by_digest: dict[str, Image] | None = None

    def spans(self, entries: Any) -> tuple[ImageSpan, ...]:
        """Reads one turn's `prompt_images`. It must be given the turns in order. Errors are clauses."""
        if entries is None:
            return ()
        if not isinstance(entries, list):
            raise DataError(f"{SPANS_KEY} is {entries!r:.60}, where the format has a list")
        return tuple(map(self._span, entries))

    def _span(self, entry: Any) -> ImageSpan:
        match entry:
            case {"sha256": str(digest), "start": int(start), "end": int(end)}:
                pixels_digest, data = entry.get("pixels_digest"), entry.get("data")
            case _:
                raise DataError(f"an entry of {SPANS_KEY} lacks its sha256, its start or its end")
        if not isinstance(pixels_digest, str | None):
            raise DataError(f"a pixels_digest is {pixels_digest!r:.60}, where the format has a string")
        images = self._images()
        if isinstance(data, str) and (own := _embedded(f"data:;base64,{data}")):
            images.setdefault(own.digest, own)
        if digest not in images:
            raise DataError(
                f"the image at prompt positions {start} to {end} is missing or was changed: none of the "
                f"row's images has its SHA-256, {digest!r:.70}"
            )
        return ImageSpan(images[digest], start, end, pixels_digest)

    def _images(self) -> dict[str, Image]:
        if self._by_digest is None:
            held = (held_image(part) for _, part in placed_parts(self._items))
            self._by_digest = {image.digest: image for image in held if image}
        return self._by_digest
