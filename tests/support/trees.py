"""Sequences that share prefixes."""

import random


def random_tree(seed, count, longest_branch):
    """Each sequence leaves an earlier one: anywhere, at or next to a page's edge, or at its end."""
    rng = random.Random(seed)
    sequences = [rng.choices(range(3, 200), k=longest_branch)]
    while len(sequences) < count:
        parent = rng.choice(sequences)
        fork = rng.choice([rng.randint(0, len(parent)), len(parent), rng.choice([1, 31, 32, 63, 64, 65])])
        added = rng.choice([0, 1, rng.randint(2, longest_branch), rng.randint(2, longest_branch)])
        sequences.append(parent[:fork] + rng.choices(range(3, 200), k=added) or [3])
    return sequences
