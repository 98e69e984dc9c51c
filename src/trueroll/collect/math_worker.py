"""The process behind --reward math-verify. It answers line for line, and ends with its input."""

import json
import signal
import sys


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    from math_verify import parse, verify

    for line in sys.stdin:
        reply, answers = json.loads(line)
        # Data sets give LaTeX without its dollars, which math-verify would search for a plain number.
        marked = (text if "$" in text or "\\boxed" in text else f"${text}$" for text in answers)
        golds = [gold for text in marked if (gold := parse(text))]
        given = parse(reply)
        print(json.dumps(any(verify(gold, given) for gold in golds) if golds else None), flush=True)


if __name__ == "__main__":
    main()
