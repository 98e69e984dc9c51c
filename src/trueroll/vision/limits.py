"""How much a request's images may hold, and where they may come from."""

import sys
from dataclasses import dataclass
from pathlib import Path

from trueroll.core import RequestError
from trueroll.core.params import refusal

# No limit may be higher. So a reader of records can keep to this one, and still open all that was sampled.
MOST_PIXELS = 2**27


@dataclass(frozen=True)
class ImageLimits:
    """By default an image must come as data: nothing is fetched, and no file is read."""

    max_image_bytes: int = 20 * 2**20
    max_image_pixels: int = 2**25  # An 8K screenshot fits.
    max_images: int = 256  # In one prompt.
    allowed_media_domains: tuple[str, ...] = ()  # Whole host names, as in vLLM. A subdomain is another host.
    allowed_local_media_path: str | Path | None = None
    fetch_seconds: float = 10.0  # For one URL, with its redirects.
    # Of one prompt's images. A body's limit does not cover URLs and paths.
    max_total_bytes: int = 512 * 2**20

    def __post_init__(self) -> None:
        if self.max_image_pixels > MOST_PIXELS:
            raise refusal("max_image_pixels", self.max_image_pixels, f"at most {MOST_PIXELS}")
        if isinstance(self.allowed_media_domains, str):  # Each of its letters would be taken for a host.
            raise refusal("allowed_media_domains", self.allowed_media_domains, "a tuple of host names")

    def check_count(self, count: int, where: str) -> None:
        if count > self.max_images:
            raise RequestError(
                f"{where} holds {count} images, and the limit is {self.max_images}. Drop some, or raise "
                "--max-images.",
                where,
            )

    def check_bytes(self, count: int, where: str) -> None:
        if count > self.max_image_bytes:
            raise RequestError(
                f"The image in {where} is larger than the limit of {self.max_image_bytes} bytes. Send a "
                "smaller file, or raise --max-image-bytes.",
                where,
            )

    def check_total_bytes(self, count: int, where: str) -> None:
        if count > self.max_total_bytes:
            raise RequestError(
                f"The images up to {where} hold more than the limit of {self.max_total_bytes} bytes in all. "
                "Send fewer or smaller files.",
                where,
            )

    def check_pixels(self, width: int, height: int, where: str) -> None:
        if width * height > self.max_image_pixels:
            or_the_flag = ", or raise --max-image-pixels" if self.max_image_pixels < MOST_PIXELS else ""
            raise RequestError(
                f"The image in {where} has {width} x {height} pixels, and the limit is "
                f"{self.max_image_pixels} in all. Scale it down{or_the_flag}.",
                where,
            )


# For images that the caller holds already, as those of a record.
WIDEST_LIMITS = ImageLimits(
    max_image_bytes=sys.maxsize,
    max_image_pixels=MOST_PIXELS,
    max_images=sys.maxsize,
    max_total_bytes=sys.maxsize,
)
