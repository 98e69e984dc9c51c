"""`trueroll export`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trueroll.core import DataError


def export(
    file: Annotated[Path, Argument(help="Rollouts of trueroll or NeMo Gym.")],
    out: Annotated[Path, Option(help="The Parquet file to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
) -> None:
    """Write rollouts as flat training rows in Parquet."""
    from trueroll.rollouts import read_rollouts
    from trueroll.rollouts.parquet import write_parquet

    if out.suffix.lower() in (".jsonl", ".json", ".csv"):
        raise DataError(f"--out is {out}, but export writes Parquet. Name a .parquet file.")
    if out.exists():
        if not out.is_file() or (file.exists() and out.samefile(file)):
            raise DataError(f"{out} is the rollout file itself, or no regular file. Give another --out.")
        if not overwrite:
            raise DataError(f"{out} already exists. Add --overwrite to replace it, or give another --out.")
    written, skipped = write_parquet(read_rollouts(file), out)
    if not written and not skipped:
        raise DataError(f"{file} holds no rollouts. Check the path.")
    if not written:
        raise DataError(
            f"None of the {skipped:,} rollouts in {file} has token ids, so there is nothing to train on. "
            "NeMo Gym records them with return_token_id_information: true."
        )
    left_out = f"; left out {skipped:,} rollouts that have no token ids" if skipped else ""
    print(f"Wrote {written:,} training rows to {out}{left_out}.")
