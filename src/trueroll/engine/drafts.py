"""N-gram speculation: guess a sample's next tokens from text that it or its group has seen.

The guesses are fed in the same step, and a token is drawn after each as usual. Draws are kept while they
equal the guesses. Bits do not depend on the batch, nor draws on the step, so the output is the same.
"""

from array import array

from trueroll.engine.group import SampleSequence
from trueroll.engine.scheduling import Plan, Scheduler

# Up to this many rows, a step's time goes to reading the weights, and one more row is nearly free.
FREE_ROWS = 12
_WINDOW = 8192  # How far back to look, in tokens.
_REACH = {2: 2, 3: 4, 4: 6, 8: FREE_ROWS}  # Tokens matched: tokens guessed.
_ID = array("i").itemsize


def add_drafts(scheduler: Scheduler[SampleSequence], plan: Plan[SampleSequence], most: int) -> None:
    """Fill the plan's free rows with up to `most` guesses per sample, the surest first."""
    free = FREE_ROWS - sum(plan.counts) - len(plan.forked)
    if free <= 0:
        return
    texts = {sequence: sequence.tokens[-_WINDOW:].tobytes() for sequence in plan.sequences}
    guesses = []
    for at, sequence in enumerate(plan.sequences):
        spec = sequence.group.spec
        is_decoding = sequence.output_length and plan.starts[at] == len(sequence.tokens) - 1
        can_take_back = not (spec.constraints and spec.constraints.has_state)
        if is_decoding and can_take_back and not spec.is_scoring:
            siblings = [
                text[-other.output_length * _ID :]
                for other, text in texts.items()
                if other.group is sequence.group and other is not sequence and other.output_length
            ]
            matched, guess = _guess([texts[sequence], *siblings, *sequence.group.finished_outputs])
            room = sequence.group.max_tokens - sequence.output_length - 1
            guesses.append((matched, at, guess[: min(most, room)]))
    for _, at, guess in sorted(guesses, reverse=True):
        if free and guess:
            free -= scheduler.speculate(plan, at, guess[:free])


def _guess(texts: list[bytes]) -> tuple[int, "array[int]"]:
    """The longest end of texts[0] that occurred before, by its length, and the ids that came next."""
    best = (0, b"")
    for matched, reach in _REACH.items():
        ending = texts[0][-matched * _ID :]
        found = next(filter(None, (_after(ending, text, reach) for text in texts)), None)
        if found is None:
            break
        best = (matched, found)
    return best[0], array("i", best[1])


def _after(ending: bytes, text: bytes, count: int) -> bytes:
    at = text.rfind(ending, 0, len(text) - _ID)
    while at > 0 and at % _ID:  # A match across the ids' edges.
        at = text.rfind(ending, 0, at + len(ending) - 1)
    return b"" if at < 0 else text[at + len(ending) : at + len(ending) + count * _ID]
