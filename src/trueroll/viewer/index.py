"""What the page needs for its summary, filters and sorting: a few numbers per episode."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from trueroll.core.items import Json
from trueroll.rollouts import Rollout
from trueroll.rollouts.compare import PairBy, prompt_key, shared_length
from trueroll.rollouts.groups import opens_episode

_TITLE, _COMPARED, _LEAD = 120, 2**12, 24  # In characters. A shared beginning longer than the last is cut.


class _Task(NamedTuple):
    group: str | None
    prompt: int


class Index:
    def __init__(self) -> None:
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self.token_ids: dict[int, set[int]] = defaultdict(set)  # By run.
        self.has = {"logprob": False, "mask": False, "gap": False}
        self.models: dict[int, str] = {}  # By run.
        self._tasks: list[_Task] = []
        self._questions: dict[int, str] = {}  # By prompt.

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, run: int, rows: Sequence[Rollout], shown: Json, counted: bool) -> None:
        """An episode is not `counted` if it is a late row of one that was added before."""
        first = next(filter(opens_episode, rows), rows[0])
        turns = [turn for row in rows for turn in row.turns]
        task = _Task(first.group, prompt_key(first))
        self._tasks.append(task)
        self._questions.setdefault(task.prompt, first.question[:_COMPARED])
        gaps = [abs(gap) for turn in shown["turns"] for gap in turn["gaps"] or () if gap is not None]
        values = {
            "run": run,
            "repeat": first.rollout_index,
            "reward": next((row.reward for row in rows if row.reward is not None), None),
            "counted": int(counted),
            "tokens": sum(len(turn.token_ids) for turn in turns),
            "truncated": int(any(row.truncated and not row.unused for row in rows)),
            "forks": _forks(shown["tokens"]),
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
        places: dict[object, int] = {}
        firsts: list[_Task] = []
        sizes: Counter[tuple[int, int]] = Counter()
        tasks, repeats = [], []
        for task, run, repeat in zip(self._tasks, self.columns["run"], self.columns["repeat"], strict=True):
            key = task.prompt if by == "prompt" or task.group is None else task.group
            if key not in places:
                places[key] = len(firsts)
                firsts.append(task if key == task.group else task._replace(group=None))
            tasks.append(places[key])
            repeats.append(sizes[run, places[key]] if repeat is None else repeat)
            sizes[run, places[key]] += 1
        titles = _titles([self._questions[task.prompt] for task in firsts])
        labels = [task.group or f"#{place}" for place, task in enumerate(firsts)]
        return self.columns | {
            "task": tasks,
            "repeat": repeats,
            "tasks": list(zip(labels, titles, strict=True)),
        }


def _forks(outline: list[Json]) -> int:
    return sum(_forks(part["branch"]) if "branch" in part else part["fork"] is not None for part in outline)


def _titles(questions: list[str]) -> list[str]:
    """Each from a little before where it first differs from the question that is most like it."""
    distinct = sorted(set(questions))
    titles = {}
    for place, question in enumerate(distinct):
        neighbours = distinct[max(place - 1, 0) : place] + distinct[place + 1 : place + 2]
        shared = max((shared_length(question, other) for other in neighbours), default=0)
        if shared <= _LEAD:
            titles[question] = question[:_TITLE]
        else:
            start = question.find(" ", shared - _LEAD // 2, shared) + 1 or shared - _LEAD // 2
            titles[question] = "…" + question[start : start + _TITLE]
    return [titles[question] for question in questions]
