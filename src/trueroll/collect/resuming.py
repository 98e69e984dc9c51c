"""What `--resume` checks beyond a run's settings: that the same rules and code would score every row."""

import hashlib
import sys
from pathlib import Path

from trueroll.collect.agent import RULES
from trueroll.collect.output import Output
from trueroll.collect.rewards import RewardFunction, Rule
from trueroll.collect.tasks import Task, TaskFile
from trueroll.collect.world import World
from trueroll.core import DataError
from trueroll.core.items import Json

# Rules 2 and 3 sample alike from a request that has only these fields.
_FIELDS_READ_ALIKE = {
    "input",
    "instructions",
    "max_output_tokens",
    "metadata",
    "model",
    "parallel_tool_calls",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
}


def check_rules(output: Output, tasks: TaskFile, world: World) -> None:
    """Refuse to resume if the file would hold rows that were sampled or scored by different rules."""

    def refusal(rules: object, cause: str) -> DataError:
        seed = (output.earlier_run or {}).get("seed")
        return DataError(
            f"Cannot resume {output.path}: it has rows of rules {rules}, this trueroll has rules {RULES}, "
            f"and {cause}. Finish it with the version that began it, or sample it again with --seed {seed} "
            "and another --out."
        )

    built_in = isinstance(world.reward, Rule) and not world.scored_by_environment
    has_rules_2 = False
    for row in output.earlier_rows():
        rules = row["trueroll"].get("rules", 1)
        if rules == RULES:
            continue
        if rules != 2:
            raise refusal(rules, "the same task may give another prompt")
        if built_in and row.get("reward") is not None:
            raise refusal(rules, "the built-in rewards have changed")
        has_rules_2 = True
    if has_rules_2:
        for task in tasks:
            if field := _field_read_otherwise(task, world):
                raise refusal(2, f"the `{field}` of {task.place} is now read as /v1/responses reads it")


def _field_read_otherwise(task: Task, world: World) -> str | None:
    request = task.request
    if isinstance(request.get("tool_choice"), dict):
        return "tool_choice"
    if "text" in request and (world.tools or request.get("tools") or "verbosity" in (request["text"] or ())):
        return "text"
    return min(request.keys() - _FIELDS_READ_ALIKE, default=None)


def check_code(output: Output, world: World, allow_change: bool) -> Json:
    """Refuse to resume with an edited reward or environment. Returns the run's entry for their files."""
    files = _code_files(world)
    digests = {flag: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for flag, path in files.items()}
    if output.earlier_run is None:
        return {"code": digests} if digests else {}
    earlier = output.earlier_run.get("code")
    if not isinstance(earlier, dict):  # The run names no code, or is from before runs recorded it.
        return {}
    for flag, path in files.items():
        if digests[flag] != earlier.get(flag) and not allow_change:
            raise DataError(
                f"Cannot resume {output.path}: {path}, the file of --{flag}, has changed since the run "
                "began. Add --allow-code-change if the finished rollouts would come out the same, or give "
                "another --out."
            )
    return {"code": earlier}  # Every row of a file holds the same run.


def _code_files(world: World) -> dict[str, Path]:
    """The file that each of --reward and --env names, if it names one."""
    modules = {}
    if isinstance(world.reward, RewardFunction):
        modules["reward"] = world.reward.name.rpartition(":")[0]
    if world.environment is not None:
        modules["env"] = world.environment.__module__
    files = {}
    for flag, module in modules.items():
        file = module if module.endswith(".py") else getattr(sys.modules.get(module), "__file__", None)
        if file and (path := Path(file).expanduser()).is_file():
            files[flag] = path
    return files
