import asyncio
from contextlib import aclosing

import pytest

from trueroll.chat.stream import Joiner
from trueroll.core import BackendError, Sample


def piece(token, finish=None):
    fields = {"prompt_token_ids": [1], "logprobs": [-1.0], "logprobs_mode": "raw_logprobs"}
    return Sample(token_ids=[token], finish_reason=finish, **fields)


def test_what_piles_up_is_joined_and_comes_before_an_error_that_ends_every_task():
    seen = []

    async def scenario():
        joiner, first_was_read = Joiner(), asyncio.Event()

        async def failing():
            joiner.add(0, piece(1))
            await first_was_read.wait()
            joiner.add(0, piece(2))
            joiner.add(0, piece(3, "length"))
            raise BackendError("Lost.")

        joiner.start(failing())
        joiner.start(asyncio.Event().wait())
        with pytest.raises(BackendError, match="Lost"):
            async with aclosing(joiner):
                async for one in joiner:
                    seen.append((one.piece.token_ids, one.so_far().token_ids, one.whole is not None))
                    first_was_read.set()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(scenario())
    assert seen == [([1], [1], False), ([2, 3], [1, 2, 3], True)]
