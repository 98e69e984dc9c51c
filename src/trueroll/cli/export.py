"""`trueroll export`"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from trueroll.cli.options import FILES_HELP
from trueroll.core import DataError
from trueroll.host.resources import keep_freed_memory

if TYPE_CHECKING:
    from trueroll.rollouts import Rollout


def export(
    paths: Annotated[list[Path], Argument(help=FILES_HELP, metavar="FILES...")],
    out: Annotated[Path, Option(help="The file to write: Parquet, or NeMo Gym's rows if it ends in .jsonl.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    skip_without_ids: Annotated[
        bool, Option("--skip-without-ids", help="Leave out rollouts whose replies have no token ids.")
    ] = False,
    model: Annotated[
        str | None, Option(help="For Parquet: the model that locates the images in another server's rows.")
    ] = None,
) -> None:
    """Write rollouts as flat training rows in Parquet, or as NeMo Gym's rows in JSONL."""
    from trueroll.rollouts.records import RECORD_SUFFIXES, record_files

    is_jsonl = out.suffix.lower() == ".jsonl"
    if not is_jsonl and out.name.lower().endswith((".json", ".ndjson", ".csv", *RECORD_SUFFIXES)):
        raise DataError(
            f"--out is {out}, but export writes Parquet or JSONL. Name a .parquet or .jsonl file."
        )
    if is_jsonl and model:
        raise DataError(
            "--model applies to Parquet only, since JSONL rows are written as they are. Leave it out."
        )
    files = record_files(paths)
    if out.exists():
        if not out.is_file() or any(file.exists() and out.samefile(file) for file in files):
            raise DataError(f"{out} is the rollout file itself, or no regular file. Give another --out.")
        if not overwrite:
            raise DataError(f"{out} already exists. Add --overwrite to replace it, or give another --out.")
    if is_jsonl:
        _export_jsonl(files, out, skip_without_ids)
    else:
        _export_parquet(files, out, skip_without_ids, model)


def _export_jsonl(files: list[Path], out: Path, skip_without_ids: bool) -> None:
    from trueroll.rollouts.jsonl_export import write_jsonl
    from trueroll.rollouts.permissions import umask_like

    with umask_like(files):
        written = write_jsonl(files, out, skip_without_ids)
    if not written:
        raise DataError(f"{_named(files)} holds no rollouts. Check the path.")
    print(f"Wrote {written:,} rows to {out}.")


def _named(files: list[Path]) -> str:
    return str(files[0]) if len(files) == 1 else f"the run of {len(files)} files"


def _export_parquet(files: list[Path], out: Path, skip_without_ids: bool, model: str | None) -> None:
    from trueroll.rollouts import read_rollouts
    from trueroll.rollouts.parquet import write_parquet
    from trueroll.rollouts.permissions import umask_like

    file = _named(files)
    keep_freed_memory()
    rollouts = read_rollouts(files, arrays=True)
    if model:
        rollouts = _located(rollouts, model)
    with umask_like(files):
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


def _located(rollouts: Iterable["Rollout"], model: str) -> Iterator["Rollout"]:
    from trueroll.host.model_files import ModelFiles
    from trueroll.rollouts.locating import located
    from trueroll.vision import ImageProcessor

    if (processor := ImageProcessor.load(ModelFiles(model))) is None:
        raise DataError(
            f"--model is {model!r}, which takes no images here. Name the model that sampled the rows."
        )
    return (located(rollout, processor) for rollout in rollouts)


def _with_ids(rollouts: Iterable["Rollout"], file: str) -> Iterator["Rollout"]:
    """A rollout in which the model never replied, as at a full context, has nothing that could be lost."""
    for rollout in rollouts:
        if rollout.has_reply and not rollout.turns:
            raise DataError(
                f"{file}, line {rollout.line}: the model's replies have no token ids. NeMo Gym records them "
                "with return_token_id_information: true. Add --skip-without-ids to leave such rollouts out."
            )
        yield rollout
