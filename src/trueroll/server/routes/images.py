"""The images that come beside a prompt's ids, on vLLM's and SGLang's token routes."""

import asyncio
from collections.abc import Sequence
from functools import cache

from trueroll.core import Image, Prompt
from trueroll.host.model_files import ModelFiles
from trueroll.server.service import Service
from trueroll.vision import ImageProcessor, read_images, takes_no_images

# Each of a prompt's images, with its place in the request.
Sources = Sequence[tuple[str, str]]


async def with_images(
    service: Service, id_lists: Sequence[Sequence[int]], source_lists: Sequence[Sources], field: str
) -> list[Prompt]:
    """The prompts of one call, expanded. A client's ids may be short or expanded already."""
    if not any(source_lists):
        return list(map(Prompt, id_lists))
    if service.tokenizer:
        processor = service.tokenizer.image_processor
    else:
        processor = await asyncio.to_thread(_processor_of, service.backend.info.model)
    if processor is None:
        raise takes_no_images(service.model_name, field)
    limits = service.settings.image_limits
    for sources in source_lists:
        limits.check_count(len(sources), field)

    images: dict[str, Image] = {}  # A batch often gives one image to many prompts.
    prompts, total_bytes = [], 0
    for ids, sources in zip(id_lists, source_lists, strict=True):
        for source, where in sources:
            if source not in images:
                (images[source],) = await read_images([(source, where)], limits)
                total_bytes += len(images[source].data)
                limits.check_total_bytes(total_bytes, where)
        own = [images[source] for source, _ in sources]
        prompts.append(await asyncio.to_thread(processor.place, ids, own) if own else Prompt(ids))
        service.check_prompt_length(prompts[-1].token_ids)
    return prompts


@cache
def _processor_of(model: str) -> ImageProcessor | None:
    """For a server that runs with --skip-tokenizer-init."""
    return ImageProcessor.load(ModelFiles(model))
