"""What the page needs for its summary, filters and sorting: a few numbers per episode."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from trueroll.core.items import Json
from trueroll.rollouts import Rollout
from trueroll.rollouts.compare import PairBy, prompt_key, shared_length
from trueroll.rollouts.groups import opens_episode

_TITLE, _COMPARED, _LEAD = 120, 2**12, 24  # In characters. A shared beginning longer than the last is cut.


class Index:
    def __init__(self) -> None:
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self.token_ids: dict[int, set[int]] = defaultdict(set)  # By run.
        self.has = {"logprob": False, "mask": False, "gap": False}
        self.models: dict[int, str] = {}  # By run.
        self._tasks: list[tuple[str | None, int]] = []  # Each episode's group and prompt.
        self._questions: dict[int, str] = {}  # By prompt.

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, run: int, rows: Sequence[Rollout], shown: Json, counted: bool) -> None:
        """An episode is not `counted` if it is a late row of one that was added before."""
        first = next(filter(opens_episode, rows), rows[0])
        turns = [turn for row in rows for turn in row.turns]
        prompt = prompt_key(first)
        self._tasks.append((first.group, prompt))
        self._questions.setdefault(prompt, first.question[:_COMPARED])
        gaps = [abs(gap) for turn in shown["turns"] for gap in turn["gaps"] or () if gap is not None]
        values = {
            "run": run,
            "repeat": first.rollout_index,
            "reward": next((row.reward for row in rows if row.reward is not None), None),
            "counted": int(counted),
            "tokens": sum(len(turn.token_ids) for turn in turns),
            "truncated": int(any(row.truncated and not row.unused for row in rows)),
            "forks": _fork_causes(shown["tokens"]),
            "seed": shown["turns"][0]["seed"] if turns else None,
            "version": next((span[0] for turn in shown["turns"] for span in turn["versions"]), None),
            "least": min((float(turn["logprobs"].min(initial=0)) for turn in shown["turns"]), default=None),
            "gap": max(gaps, default=None),
        }
        for name, value in values.items():
            self.columns[name].append(value)
        for turn in turns:
            self.token_ids[run].update(turn.prompt_token_ids, turn.token_ids)
            self.has["logprob"] = True
            self.has["mask"] |= turn.mask is not None
        self.has["gap"] |= bool(gaps)
        if turns and run not in self.models:
            self.models[run] = turns[0].model or str(first.row["response"].get("model") or "")

    def to_json(self, by: PairBy) -> Json:
        """Episodes without a group are one task if their prompts are equal."""
        keys = [prompt if by == "prompt" or group is None else group for group, prompt in self._tasks]
        questions: dict[str | int, str] = {}
        for key, (_, prompt) in zip(keys, self._tasks, strict=True):
            questions.setdefault(key, self._questions[prompt])
        places = {key: place for place, key in enumerate(questions)}
        labels = [key if isinstance(key, str) else f"#{place}" for key, place in places.items()]
        tasks = list(zip(labels, titles(list(questions.values())), strict=True))
        return self.columns | {"task": [places[key] for key in keys], "tasks": tasks}


def _fork_causes(outline: list[Json]) -> list[str]:
    causes = []
    for part in outline:
        if "branch" in part:
            causes += _fork_causes(part["branch"])
        elif part["fork"] is not None:
            causes.append(part["fork"])
    return causes


def titles(questions: list[str]) -> list[str]:
    """Each from a little before where it first differs from the question that is most like it."""
    distinct = sorted(set(questions))
    found = {}
    for place, question in enumerate(distinct):
        neighbours = distinct[max(place - 1, 0) : place] + distinct[place + 1 : place + 2]
        shared = max((shared_length(question, other) for other in neighbours), default=0)
        if shared <= _LEAD:
            found[question] = question[:_TITLE]
        else:
            start = question.find(" ", shared - _LEAD // 2, shared) + 1 or shared - _LEAD // 2
            found[question] = "…" + question[start : start + _TITLE]
    return [found[question] for question in questions]
