"""`trueroll export`"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from trueroll.core import DataError

if TYPE_CHECKING:
    from trueroll.rollouts import Rollout


def export(
    file: Annotated[Path, Argument(help="Rollouts of trueroll or NeMo Gym.")],
    out: Annotated[Path, Option(help="The Parquet file to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    skip_without_ids: Annotated[
        bool, Option("--skip-without-ids", help="Leave out rollouts whose replies have no token ids.")
    ] = False,
) -> None:
    """Write rollouts as flat training rows in Parquet."""
    from trueroll.rollouts import read_rollouts
    from trueroll.rollouts.parquet import write_parquet
    from trueroll.rollouts.permissions import umask_like

    if out.suffix.lower() in (".jsonl", ".json", ".csv"):
        raise DataError(f"--out is {out}, but export writes Parquet. Name a .parquet file.")
    if out.exists():
        if not out.is_file() or (file.exists() and out.samefile(file)):
            raise DataError(f"{out} is the rollout file itself, or no regular file. Give another --out.")
        if not overwrite:
            raise DataError(f"{out} already exists. Add --overwrite to replace it, or give another --out.")
    rollouts = read_rollouts(file)
    with umask_like([file]):
        written, skipped = write_parquet(rollouts if skip_without_ids else _with_ids(rollouts, file), out)
    if not written and not skipped:
        raise DataError(f"{file} holds no rollouts. Check the path.")
    if not written:
        raise DataError(
            f"None of the {skipped:,} rollouts in {file} has token ids, so there is nothing to train on. "
            "NeMo Gym records them with return_token_id_information: true."
        )
    left_out = f"; left out {skipped:,} rollouts that have no token ids" if skipped else ""
    print(f"Wrote {written:,} training rows to {out}{left_out}.")


def _with_ids(rollouts: Iterable["Rollout"], file: Path) -> Iterator["Rollout"]:
    """A rollout in which the model never replied, as at a full context, has nothing that could be lost."""
    for rollout in rollouts:
        if rollout.has_reply and not rollout.turns:
            raise DataError(
                f"{file}, line {rollout.line}: the model's replies have no token ids. NeMo Gym records them "
                "with return_token_id_information: true. Add --skip-without-ids to leave such rollouts out."
            )
        yield rollout
