"""The Lark that forces a tool call (chat/formats.py), as a structural tag for SGLang's XGrammar."""

import json
import re
from collections import deque
from typing import Any

_RULE = re.compile(r"([a-z]\w*):\s*(.*)")
_SYMBOL = re.compile(r'"(?:[^"\\]|\\.)*"|<\[\d+\]>|[a-z]\w*|\S')
_MOST_FORMATS = 10_000  # Each use of a rule is written out.


def structural_tag(lark: str) -> str | None:
    """None if it uses more of Lark than strings, token ids, %json, |, (), * and rules without recursion."""
    matches = [_RULE.fullmatch(line.strip()) for line in lark.split("\n") if line.strip()]
    rules = {match[1]: match[2] for match in matches if match}
    if len(rules) < len(matches):
        return None
    try:
        return json.dumps({"type": "structural_tag", "format": _Reader(rules).rule("start")})
    except (LookupError, ValueError, RecursionError):
        return None


class _Reader:
    def __init__(self, rules: dict[str, str]) -> None:
        self._rules = rules
        self._count = 0

    def rule(self, name: str) -> Any:
        text = self._rules[name]
        if text.startswith("%json"):
            return {"type": "json_schema", "json_schema": json.loads(text.removeprefix("%json"))}
        symbols = deque(_SYMBOL.findall(text))
        found = self._choice(symbols)
        if symbols:
            raise ValueError(f"unexpected {symbols[0]}")
        return found

    def _choice(self, symbols: deque[str]) -> Any:
        sequences: list[list[Any]] = [[]]
        while symbols and symbols[0] != ")":
            symbol = symbols.popleft()
            if symbol == "|":
                sequences.append([])
            elif symbol == "*":
                sequences[-1].append({"type": "star", "content": sequences[-1].pop()})
            else:
                sequences[-1].append(self._element(symbol, symbols))
        return _combined("or", [_combined("sequence", sequence) for sequence in sequences])

    def _element(self, symbol: str, symbols: deque[str]) -> Any:
        self._count += 1
        if self._count > _MOST_FORMATS:
            raise ValueError("too large")
        if symbol == "(":
            inner = self._choice(symbols)
            symbols.popleft()
            return inner
        if symbol.startswith('"'):
            return {"type": "const_string", "value": json.loads(symbol)}
        if symbol.startswith("<["):
            return {"type": "token", "token": int(symbol[2:-2])}
        return self.rule(symbol)


def _combined(kind: str, elements: list[Any]) -> Any:
    return {"type": kind, "elements": elements} if len(elements) > 1 else elements[0]
