"""An environment for `trueroll collect`: find a secret number, with a tool or by saying a guess.

trueroll collect examples/guessing.jsonl --env examples/guessing.py:Guessing \
    --model HuggingFaceTB/SmolLM2-135M-Instruct -n 4 --max-tokens 48 --max-turns 4 --out guessing.jsonl
"""

import re

from trueroll.collect import Environment


class Guessing(Environment):
    tools = (
        {
            "name": "guess",
            "description": "Says whether the secret number is higher or lower than a guess.",
            "parameters": {
                "type": "object",
                "properties": {"number": {"type": "integer"}},
                "required": ["number"],
            },
        },
    )

    def start(self):
        self.guesses = 0
        self.found = False

    def guess(self, number):
        if not isinstance(number, int):
            return "The guess must be a whole number."
        self.guesses += 1
        self.found |= number == self.task["secret"]
        if self.found:
            return "Correct."
        return (
            f"No, it is {'higher' if number < self.task['secret'] else 'lower'} than {number}. Guess again."
        )

    def step(self, messages):
        """A model that cannot call tools plays in plain text."""
        numbers = re.findall(r"\d{1,9}", messages[-1]["content"] or "")
        hint = self.guess(int(numbers[-1])) if numbers and not self.found else "Name one number."
        return None if self.found else hint

    def reward(self, messages):
        return {"reward": float(self.found), "guesses": self.guesses}
