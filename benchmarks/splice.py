"""What episodes add to a turn at 32k tokens of history, against rendering and tokenising it again.

python benchmarks/splice.py [--quick] [--chat-template FILE]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from trueroll.chat import Tokenizer
from trueroll.core import BackendInfo, Sample, SamplingParams
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INFO = BackendInfo(
    model=MODEL,
    kind="none",
    vocab_size=49152,
    max_model_len=2**20,
    eos_token_ids=(2,),
    logprobs_mode="processed_logprobs",
)
MEASURED = 15


def measure(tokenizer: Tokenizer, episodes: Episodes, history: int, turn_tokens: int) -> list[float]:
    """Messages in the history, then median milliseconds to begin, to commit and to render afresh."""
    text = " ".join(["word"] * (turn_tokens // 2))
    ids, params = [*tokenizer.encode(text), 2], SamplingParams()
    messages = [{"role": "user", "content": "Go."}]
    rows: list[tuple[float, ...]] = []
    while len(rows) < MEASURED:
        sent = json.loads(json.dumps(messages))  # Fresh strings, as a request brings them.
        start = time.perf_counter()
        prompt = episodes.begin(sent)
        begun = time.perf_counter()
        sample = Sample(
            prompt_token_ids=prompt.token_ids,
            token_ids=ids,
            logprobs=[-1.0] * len(ids),
            logprobs_mode="processed_logprobs",
            finish_reason="stop",
        )
        episodes.commit(prompt, sample, params, INFO, {"content": text})
        committed = time.perf_counter()
        if len(prompt.token_ids) < history:
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": text}]
            continue
        assert prompt.prefix_length and not prompt.fork
        tokenizer.render(sent)
        rows.append((begun - start, committed - begun, time.perf_counter() - committed))
    return [len(messages), *(1000 * statistics.median(column) for column in zip(*rows, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--chat-template")
    args = parser.parse_args()
    start = time.perf_counter()
    tokenizer = Tokenizer.load(MODEL, args.chat_template)
    print(f"tokenizer load: {time.perf_counter() - start:.2f} s")
    history = 2048 if args.quick else 32768
    print(f"{history} tokens of history\nmessages  recorded  begin ms  commit ms  full render ms")
    for turn_tokens in (1024, 256):
        with tempfile.TemporaryDirectory() as folder, Recorder(Path(folder) / "out.jsonl") as recorder:
            for used in (None, recorder):
                count, begin, commit, full = measure(
                    tokenizer, Episodes(tokenizer, used), history, turn_tokens
                )
                print(
                    f"{count:8.0f}  {'yes' if used else 'no':>8}  {begin:8.2f}  {commit:9.2f}  {full:14.2f}"
                )


if __name__ == "__main__":
    main()
