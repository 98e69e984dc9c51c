"""An episode's turns. Each holds only the ids that it added, so memory grows with the tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from trueroll.core.messages import Message, Tools
from trueroll.rollouts import Turn, episode_rows
from trueroll.rollouts.score import Score


@dataclass(frozen=True)
class TemplateInputs:
    """What a template renders from besides the messages."""

    tools: Tools
    variables: Mapping[str, Any] | None
    digest: int


@dataclass(eq=False, kw_only=True)
class Node:
    episode: "Episode"
    turn: Turn  # Without its prompt: see `ids`.
    base: "Node | None"  # The turn whose ids this one's prompt begins with.
    added: tuple[int, ...]  # The ids after the base's: the rest of the prompt, then the output.
    reply_index: int  # Among the messages.
    question_key: int  # History's key of the messages that it answers,
    reply_key: int  # of those with the reply,
    preamble_key: int  # and of the system prompt with the tools.
    template_inputs: TemplateInputs
    reasoning: dict[int, str]  # By place, for the assistant messages since the base.
    reply: Message
    claims: set[str] = field(default_factory=set)  # Prompts, answered or under way, that go on from this one.

    def lineage(self) -> Iterator["Node"]:
        """This turn and those before it whose ids it extends, latest first."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.base

    def last_reasoning(self) -> int | None:
        """The index of the latest reply whose reasoning this turn's ids hold."""
        return next((node.reply_index for node in self.lineage() if node.reasoning[node.reply_index]), None)

    def ids(self) -> tuple[int, ...]:
        ids: list[int] = []
        for node in reversed(list(self.lineage())):
            ids += node.added
        return tuple(ids)

    @cached_property
    def digest(self) -> int:
        """Of all its ids. Needed only to tell lookalikes apart."""
        return hash(self.ids())

    def whole_turn(self) -> Turn:
        ids = self.ids()
        return replace(self.turn, prompt_token_ids=ids[: len(ids) - len(self.turn.token_ids)])


@dataclass(eq=False)
class Episode:
    id: str
    named: bool  # By the client.
    nodes: list[Node] = field(default_factory=list)
    score: Score = field(default_factory=Score)
    closed: bool = False
    size: int = 0  # An estimate of its bytes.

    @property
    def scopes(self) -> tuple[str | None, ...]:
        """Under which episode ids its turns are looked for. None is a request that names no episode."""
        return (self.id,) if self.named else (self.id, None)

    def branch_reason(
        self, question_key: int, preamble_key: int, length: int, parent: Node | None
    ) -> str | None:
        """Why a turn with `length` messages does not simply follow its parent, or open the episode."""
        if any(node.question_key == question_key for node in self.nodes):
            return "retry"
        if parent is not None:
            return "edited" if any(node.turn.parent == parent.turn.id for node in self.nodes) else None
        if not self.nodes:
            return None
        alike = [node for node in self.nodes if node.preamble_key == preamble_key]
        if not alike:
            return "sub_agent"
        return "compaction" if length < alike[-1].reply_index else "edited"

    def snapshot(self) -> "Episode":
        """A copy that later turns and eviction leave as it is."""
        return replace(self, nodes=list(self.nodes))

    def overview(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "group": self.score.group,
            "closed": self.closed,
            "reward": self.score.reward,
            "turn_count": len(self.nodes),
            "fork_count": sum(node.turn.fork is not None for node in self.nodes),
        }

    def summary(self) -> dict[str, Any]:
        turns = [node.whole_turn() for node in self.nodes]
        outline = [
            {
                "id": turn.id,
                "parent": turn.parent,
                "fork": turn.fork,
                "contiguous": node.base is not None,
                "warnings": list(turn.warnings),
                "reward": self.score.turn_rewards.get(turn.id),
                "finish_reason": turn.finish_reason,
                "prompt_tokens": len(turn.prompt_token_ids),
                "completion_tokens": len(turn.token_ids),
            }
            for node, turn in zip(self.nodes, turns, strict=True)
        ]
        rows = episode_rows(turns, episode=self.id, **vars(self.score))
        return self.overview() | {"turns": outline, "rows": rows}
