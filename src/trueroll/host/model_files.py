"""A model's files, from a folder or the Hugging Face Hub."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trueroll.core.errors import ModelError

ADAPTER_CONFIG = "adapter_config.json"


def read_text(path: Path) -> str:
    return path.read_bytes().decode("utf-8-sig")


class ModelFiles:
    """Fetches files one by one, by name: not every mirror of the Hub can list a repository."""

    def __init__(self, model: str | Path) -> None:
        self.name = str(model)
        folder = Path(os.path.expanduser(model))  # Unlike Path's, os.path's tests never raise.
        self.folder = folder if self.name and os.path.isdir(folder) else None
        if self.folder is None and (
            isinstance(model, Path) or os.path.exists(folder) or self.name[:1] in "./~"
        ):
            raise ModelError(
                f"The model {self.name!r:.300} is not a folder. Give the folder that holds config.json, "
                "or a Hugging Face name."
            )

    def find(self, filename: str) -> Path | None:
        """The file's path, or None if the model has no such file. A cached answer needs no network."""
        if self.folder is not None:
            return path if os.path.isfile(path := self.folder / filename) else None
        return self._from_hub(filename)

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise ModelError(
                f"The model {self.name!r} has no {filename}. Check the name: it must be a Hugging Face "
                "model, or a folder as save_pretrained writes it."
            )
        return path

    def read_json(self, filename: str, *, required: bool = False) -> dict[str, Any]:
        """The file's JSON object; empty if an optional file is absent."""
        path = self.require(filename) if required else self.find(filename)
        if path is None:
            return {}
        try:
            data = json.loads(read_text(path))
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(
                f"Cannot read {path}: {error}. Repair it, as UTF-8, or download it again."
            ) from None
        if not isinstance(data, dict):
            raise ModelError(f"{path} does not hold a JSON object. Repair it or download it again.")
        return data

    @property
    def is_adapter(self) -> bool:
        """Whether this is a PEFT adapter, with no weights of a whole model beside it."""
        whole = ("model.safetensors", "model.safetensors.index.json") if self.folder else ("config.json",)
        return not any(map(self.find, whole)) and self.find(ADAPTER_CONFIG) is not None

    def of_base(self) -> "ModelFiles":
        """The files that hold the config and the weights. For an adapter, they are its base model's."""
        if not self.is_adapter:
            return self
        settings = self.read_json(ADAPTER_CONFIG)
        name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        remedy = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the base's folder"
        if not name or not isinstance(name, str):
            raise ModelError(f"The adapter {self.name!r} names no base model. {remedy}.")
        try:
            base = ModelFiles(name)
            base.require("config.json")
        except ModelError as error:
            raise ModelError(f"The adapter {self.name!r} needs its base. {error} {remedy}.") from None
        if base.folder is None and revision not in (None, "main", base.revision):
            raise ModelError(
                f"The adapter {self.name!r} needs revision {revision!r:.80} of {name}. {remedy}."
            )
        return base

    def of_tokenizer(self) -> "ModelFiles":
        """An adapter that has no tokenizer uses its base's."""
        has_own = not self.is_adapter or self.find("tokenizer_config.json") or self.find("tokenizer.json")
        return self if has_own else self.of_base()

    def stated_eos_ids(self) -> set[int]:
        """The ids that end a turn according to the two configs, for a model of any architecture."""
        base = self.of_base()
        config = base.read_json("config.json")
        holders = (config, config.get("text_config"), base.read_json("generation_config.json"))
        stated = [holder.get("eos_token_id") for holder in holders if isinstance(holder, dict)]
        id_lists = [ids if isinstance(ids, list) else [ids] for ids in stated]
        return {token for ids in id_lists for token in ids if type(token) is int}

    @property
    def revision(self) -> str | None:
        """The Hub's commit that `find` reads, so that transformers does not fetch a later one."""
        config = None if self.folder else self.find("config.json")
        return config.parent.name if config else None

    @contextmanager
    def in_utf8(self) -> Iterator[str]:
        """What to give transformers, which refuses a byte-order mark: the model, or a copy without the marks.

        An adapter's folder gets its base's config, by which transformers chooses a tokenizer's class.
        """
        entries = list(self.folder.absolute().iterdir()) if self.folder else []
        lacks_config = bool(entries) and self.is_adapter and self.find("config.json") is None
        if lacks_config:
            entries.append(self.of_base().require("config.json").absolute())
        texts = [path for path in entries if path.suffix in (".json", ".jinja") and path.is_file()]
        marked = [path for path in texts if path.read_bytes().startswith(codecs.BOM_UTF8)]
        if not marked and not lacks_config:
            yield str(self.folder or self.name)
            return
        with TemporaryDirectory() as copy:
            for path in entries:
                if path in marked:
                    Path(copy, path.name).write_bytes(read_text(path).encode())
                else:
                    Path(copy, path.name).symlink_to(path)
            yield copy

    def _from_hub(self, filename: str) -> Path | None:
        from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(self.name, filename)
            if cached is not None:  # A path, or the cache's note that there is no such file.
                return Path(cached) if isinstance(cached, str) else None
            if constants.HF_HUB_OFFLINE:
                return None
            return Path(hf_hub_download(self.name, filename))
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status == 404:  # By its status, since a mirror lacks the header that names a missing file.
                return None
            reason = f"HTTP {status}" if status else str(cause).strip().partition("\n")[0]
            raise ModelError(
                f"Cannot get {filename} of the model {self.name!r}: it is not a folder, and the Hugging "
                f"Face Hub did not serve it ({reason}). Check the name and the connection. A gated model "
                "needs HF_TOKEN; HF_HUB_OFFLINE=1 uses only what is already downloaded."
            ) from None
