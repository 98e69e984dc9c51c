"""What `--resume` checks beyond a run's settings: that the same code would score every row."""

import hashlib
import sys
from pathlib import Path

from trueroll.collect.output import Output
from trueroll.collect.rewards import RewardFunction
from trueroll.collect.world import World
from trueroll.core import DataError
from trueroll.core.items import Json


def check_code(output: Output, world: World, allow_change: bool) -> Json:
    """Refuse to resume with an edited reward or environment. Returns the run's entry for their files."""
    files = _code_files(world)
    digests = {flag: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for flag, path in files.items()}
    if output.earlier_run is None:
        return {"code": digests} if digests else {}
    earlier = output.earlier_run.get("code")
    if not isinstance(earlier, dict):  # The run names no code.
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
