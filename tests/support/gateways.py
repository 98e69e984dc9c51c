"""`serve --upstream` and `collect --upstream` as commands, and checks of what they record."""

import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import pairwise

import openai

from tests.support.collecting import read_jsonl
from tests.support.served import serve_process

KEY = "sesame-4711"


def finished(*arguments, key=KEY):
    command = [sys.executable, "-m", "trueroll", *map(str, arguments)]
    env = os.environ | {"TRUEROLL_UPSTREAM_API_KEY": key}
    return subprocess.run(command, capture_output=True, text=True, env=env)


@contextmanager
def gateway(model, *arguments):
    """`trueroll serve`, stopped as an operator would stop it. Yields a client."""
    with serve_process(*map(str, (model, *arguments))) as (process, http, log):
        yield http
        process.terminate()
        assert KEY not in log + process.communicate()[1]


def converse(http, episode, turns=3, **settings):
    """A stock client that knows nothing of tokens."""
    client = openai.OpenAI(
        base_url=str(http.base_url.join(f"/episodes/{episode}/v1")), api_key="unused", max_retries=0
    )
    model, messages = client.models.list().data[0].id, []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Tell me fact {turn} about {episode}."})
        reply = client.chat.completions.create(model=model, messages=messages, **{"max_tokens": 8} | settings)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})


def turns_of(path):
    """Each row's model calls."""
    rows = read_jsonl(path)
    return [[item for item in row["response"]["output"] if "generation_token_ids" in item] for row in rows]


def assert_contiguous(turns):
    for earlier, later in pairwise(turns):
        prefix = earlier["prompt_token_ids"] + earlier["generation_token_ids"]
        assert later["prompt_token_ids"][: len(prefix)] == prefix
