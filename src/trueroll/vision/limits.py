"""How much a request's images may hold, and where they may come from."""

from dataclasses import dataclass
from pathlib import Path

from trueroll.core import RequestError


@dataclass(frozen=True)
class ImageLimits:
    """By default an image must come as data: nothing is fetched, and no file is read."""

    max_image_bytes: int = 20 * 2**20
    max_image_pixels: int = 2**25  # An 8K screenshot fits.
    max_images: int = 256  # In one prompt.
    allowed_media_domains: tuple[str, ...] = ()  # Whole host names, as in vLLM. A subdomain is another host.
    allowed_local_media_path: str | Path | None = None
    fetch_seconds: float = 10.0  # For one URL, with its redirects.
    max_total_bytes: int = (
        512 * 2**20
    )  # Of one prompt's images. A body's limit does not cover URLs and paths.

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
            raise RequestError(
                f"The image in {where} has {width} x {height} pixels, and the limit is "
                f"{self.max_image_pixels} in all. Scale it down, or raise --max-image-pixels.",
                where,
            )
