"""Gives each reward in verifiers' traces.jsonl to its episode: reward_verifiers.py TRACES [URL]"""

import json
import os
import sys
from pathlib import Path

import httpx

url = sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8000"
headers = {"X-API-Key": os.environ.get("TRUEROLL_API_KEY", "")}
for line in Path(sys.argv[1]).read_bytes().splitlines():
    for trace in json.loads(line)["traces"]:
        if trace["ok"]:  # A rollout that failed has no reward, which is not a reward of 0.
            reward = sum(part["score"] * part["weight"] for part in trace["rewards"].values() if part)
            body = {"reward": reward, "group": trace["task"]["key"]}
            httpx.post(f"{url}/episodes/{trace['id']}/close", json=body, headers=headers).raise_for_status()
