"""A logits processor that makes any model say a script, so that a real engine can drive a real agent.

TRUEROLL_SCRIPT names a JSON file: {"model": a folder, "replies": [text, ...]}. The reply is chosen by the
number of turns in the prompt, so `verify` can replay it. At each ¤ the model draws a digit of its own, whose
logprob depends on every token before it.
"""

import json
import os
from pathlib import Path

import numpy as np

from trueroll.chat import Tokenizer
from trueroll.sampling import AdapterLogitsProcessor

FREE = "¤"


class Script(AdapterLogitsProcessor):
    def __init__(self, config):
        super().__init__(config)
        script = json.loads(Path(os.environ["TRUEROLL_SCRIPT"]).read_text())
        self.tokenizer = Tokenizer.load(script["model"])
        self.digits = [self.encode(digit)[0] for digit in "0123456789"]
        self.replies = list(map(self.choices, script["replies"]))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def choices(self, reply):
        """For each position, the ids that may be drawn."""
        first, *others = ([[token] for token in self.encode(part)] for part in reply.split(FREE))
        return first + [ids for other in others for ids in [self.digits, *other]]

    def new_req_logits_processor(self, params):
        reply = []

        def steer(prompt_ids, output_ids, logits):
            if not reply:
                prompt = b"".join(map(self.tokenizer.token_bytes, prompt_ids))
                reply.extend(self.replies[min(prompt.count(b"Step number "), len(self.replies) - 1)])
            allowed = reply[min(len(output_ids), len(reply) - 1)]
            steered = np.full_like(logits, -np.inf)
            steered[allowed] = logits[allowed]
            return steered

        return steer
