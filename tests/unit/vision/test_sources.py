"""What a client may send as an image, and what is refused before any pixel is decoded."""

import asyncio
import base64
import io
import os
import random
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from aiohttp import web

from tests.support.fake_upstream import Fake, run
from tests.support.images import picture, png, saved
from trueroll.core import Image, RequestError
from trueroll.vision import ImageLimits, data_url, decode, flattened, read_image, read_images
from trueroll.vision.cache import BoundedCache

PNG = png()


def refusal(source, **limits):
    with pytest.raises(RequestError) as raised:
        read_image(source, ImageLimits(**limits), "parts[3]")
    assert raised.value.param == "parts[3]"
    return str(raised.value)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_every_form_of_data_gives_the_very_bytes(file_format):
    image = saved(picture(), file_format)
    text = base64.b64encode(image.data).decode()
    wrapped = base64.encodebytes(image.data).decode().replace("\n", "\r\n")
    forms = [image, image.data, text, text.rstrip("="), wrapped, data_url(image)]
    forms += [f"DATA:application/octet-stream;name=a.bin;BASE64,{text}"]
    assert [read_image(form) for form in forms] == [image] * len(forms)


def test_a_pil_image_becomes_a_png_of_what_it_shows():
    exif = PIL.Image.Exif()
    exif[274] = 6
    turned = saved(picture(), "JPEG", exif=exif)
    assert decode(read_image(PIL.Image.open(io.BytesIO(turned.data)))).tobytes() == decode(turned).tobytes()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (saved(picture(), "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (b"<svg/>", "not a PNG, JPEG, WebP or GIF"),
        ("", "not a PNG, JPEG, WebP or GIF"),
        ("data:image/png,abc", "must begin as"),
        ("data:image/png;base64,é!", "not valid base64"),
        (PNG.data[:-200], "cannot be decoded"),
        (PNG.data[:12], "cannot be decoded"),
        (saved(picture(), "JPEG").data[:-200], "cannot be decoded"),
        (saved(PIL.Image.fromarray(np.full((4, 4), 30000, np.uint16))), "16 or more bits"),
        (7, "not int"),
    ],
    ids=range(10),
)
def test_what_is_no_whole_image_is_refused_with_its_cause(source, words):
    assert words in refusal(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_damage_anywhere_gives_an_image_or_a_refusal(file_format):
    rng, whole, refused = random.Random(0), saved(picture(0, 12, 8), file_format).data, 0
    for _ in range(300):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            image = read_image(data, ImageLimits(max_image_pixels=2**16))
        except RequestError:
            refused += 1
        else:
            assert decode(flattened(image)).tobytes() == decode(image).tobytes()
    assert 0 < refused < 300


def with_no_pixels(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return PNG.data[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG.data[33:60]


def test_limits_are_checked_before_decoding():
    assert "9000 x 9000 pixels" in refusal(with_no_pixels(9000))
    assert "--max-image-bytes" in refusal("!" * 5000, max_image_bytes=100)
    assert "--max-image-bytes" in refusal(PNG, max_image_bytes=len(PNG.data) - 1)
    assert read_image(PNG, ImageLimits(max_image_bytes=len(PNG.data), max_image_pixels=48 * 32)) == PNG
    assert "--max-image-pixels" in refusal(PNG, max_image_pixels=48 * 32 - 1)  # Its size is cached by now.
    with pytest.raises(RequestError, match="--max-images"):
        asyncio.run(read_images([("?", "a")] * 3, ImageLimits(max_images=2)))
    with pytest.raises(RequestError, match="in all"):
        asyncio.run(read_images([(PNG, "a")] * 3, ImageLimits(max_total_bytes=2 * len(PNG.data))))


def test_a_file_is_read_only_inside_the_allowed_folder(tmp_path):
    allowed, beside = tmp_path / "media", tmp_path / "media-2"
    for folder in (allowed, beside):
        folder.mkdir()
        (folder / "a b.png").write_bytes(PNG.data)
    inside, outside = allowed / "a b.png", beside / "a b.png"
    (allowed / "link.png").symlink_to(outside)
    os.mkfifo(allowed / "pipe.png")
    limits = ImageLimits(allowed_local_media_path=allowed)
    for source in (inside, str(inside), inside.as_uri()):
        assert read_image(source, limits) == PNG
        assert "--allowed-local-media-path" in refusal(source)
    others = (outside, beside / "none.png", f"{allowed}/../media-2/a b.png", f"{allowed}/\0.png")
    for source in (*others, allowed / "link.png", allowed / "pipe.png"):
        assert "--allowed-local-media-path" in refusal(source, allowed_local_media_path=allowed)
    assert "No such file" in refusal(allowed / "none.png", allowed_local_media_path=allowed)
    assert "--max-image-bytes" in refusal(inside, allowed_local_media_path=allowed, max_image_bytes=9)


@run
async def test_a_url_is_fetched_only_from_an_allowed_host_and_within_the_limits():
    def redirect(location):
        return lambda _: web.Response(status=302, headers={"Location": location})

    async def endless():
        while True:
            yield bytes(2**12)
            await asyncio.sleep(0)

    async with Fake() as site:
        by_other_name = f"http://localhost:{site.port}"  # The same server, as a host that is not allowed.
        site.routes |= {
            "/a.png": lambda _: web.Response(body=PNG.data),
            "/near": redirect("/a.png"),
            "/far": redirect(f"{by_other_name}/a.png"),
            "/circle": redirect("/circle"),
            "/endless": lambda _: web.Response(body=endless()),
            "/slow": lambda _: asyncio.sleep(60),
        }

        async def fetch(url, **limits):
            limits = {"allowed_media_domains": ("127.0.0.1",), "max_image_bytes": 2**16} | limits
            site.calls.clear()
            try:
                return await read_images([(url, "a")], ImageLimits(**limits))
            except RequestError as error:
                return str(error)

        assert "--allowed-media-domains" in await fetch(f"{site.url}/a.png", allowed_media_domains=())
        assert not site.calls
        assert "--allowed-media-domains" in await fetch(f"http://127.0.0.1@localhost:{site.port}/a.png")
        assert not site.calls
        assert "--allowed-media-domains" in await fetch(f"{site.url}/far")
        assert site.calls == [("/far", None)]
        assert await fetch(f"{site.url}/near") == [PNG]
        assert "TooManyRedirects" in await fetch(f"{site.url}/circle")
        assert "--max-image-bytes" in await fetch(f"{site.url}/endless")
        assert "0.05 seconds" in await fetch(f"{site.url}/slow", fetch_seconds=0.05)
        assert "answered 404" in await fetch(f"{site.url}/none")
        limits = ImageLimits(allowed_media_domains=("127.0.0.1",))
        assert await asyncio.to_thread(read_image, f"{site.url}/a.png", limits) == PNG


def test_only_a_file_that_servers_read_differently_is_flattened():
    see_through, exif = picture(), PIL.Image.Exif()
    see_through.putalpha(128)
    exif[274] = 3
    for image in (PNG, saved(picture().convert("RGBA")), saved(picture(), "JPEG")):
        assert flattened(image) is image
    for image in (saved(see_through), saved(picture(), "JPEG", exif=exif)):
        as_it_lies = PIL.Image.open(io.BytesIO(flattened(image).data))
        assert as_it_lies.tobytes() == decode(image).tobytes() and not as_it_lies.getexif()


def test_the_cache_keeps_what_was_used_last_within_its_capacity():
    cache, made = BoundedCache(4, lambda image: len(image.data)), []
    for key in ("aa", "bb", "aa", "cc", "aa", "bb", "too large", "too large"):
        assert cache.get(key, lambda key=key: made.append(key) or Image(key.encode())).data == key.encode()
    assert made == ["aa", "bb", "cc", "bb", "too large", "too large"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_records_image_has_the_highest_limit_that_a_server_can_have():
    with pytest.raises(RequestError, match=r"12000 x 12000 pixels.*Scale it down\.$"):
        decode(Image(with_no_pixels(12000)))
    with pytest.raises(RequestError, match="at most"):
        ImageLimits(max_image_pixels=2**27 + 1)


def test_one_string_is_not_taken_for_a_list_of_hosts():
    with pytest.raises(RequestError, match="a tuple of host names"):
        ImageLimits(allowed_media_domains="example.com")
