"""Gives each sample's score in an inspect-ai log to its episode: reward_inspect.py LOG [URL]"""

import asyncio
import os
import sys

import httpx
from inspect_ai.log import read_eval_log
from inspect_ai.model import messages_to_openai
from inspect_ai.scorer import value_to_float

url = sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8000"
headers = {"X-API-Key": os.environ.get("TRUEROLL_API_KEY", "")}
log = read_eval_log(sys.argv[1], resolve_attachments=True)
for sample in log.samples:
    if sample.scores:  # A sample that failed has none.
        score, *_ = sample.scores.values()
        body = {
            "messages": asyncio.run(messages_to_openai(sample.messages)),
            "reward": value_to_float()(score.value),
            "group": f"{log.eval.task}/{sample.id}",
        }
        httpx.post(f"{url}/episodes/close", json=body, headers=headers).raise_for_status()
