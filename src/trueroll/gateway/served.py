"""What a gateway knows of the model that its upstreams run. No weights, and any architecture."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Self

from trueroll.chat import Tokenizer
from trueroll.core import ModelError
from trueroll.core.params import is_integer
from trueroll.gateway.clients.connection import Connection
from trueroll.host.model_files import ModelFiles
from trueroll.vision import ImageProcessor


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str
    vocab_size: int
    eos_token_ids: tuple[int, ...] = ()
    max_model_len: int | None = None  # For upstreams that state no limit of their own.
    tokenizer: Tokenizer | None = None
    image_processor: ImageProcessor | None = None
    routing_shape: tuple[int, int] | None = None  # (layers, k): SGLang sends routed experts without it.
    # What a whole model has at least, for telling half an update. 0 if the config does not say.
    num_layers: int = 0
    num_outer_tensors: int = 0  # The embeddings, the last norm and, unless it is tied, the head.

    @classmethod
    def load(cls, model: str, tokenizer: Tokenizer | None = None, trust_remote_code: bool = False) -> Self:
        files = ModelFiles(model).of_base()
        config = files.read_json("config.json", required=True)
        if isinstance(text_config := config.get("text_config"), dict):  # A multimodal model's language part.
            config |= {key: value for key, value in text_config.items() if value is not None}
        if config.get("vocab_size") is None:
            config |= _from_transformers(files, trust_remote_code)
        if not is_integer(config["vocab_size"]) or config["vocab_size"] < 1:
            raise ModelError(f"The config.json of {model!r} gives no vocab_size. Add the model's own.")
        integers = {key: value for key, value in config.items() if is_integer(value)}
        num_layers, num_experts = integers.get("num_hidden_layers", 0), integers.get("num_experts_per_tok")
        return cls(
            name=model,
            vocab_size=config["vocab_size"],
            eos_token_ids=tuple(sorted(tokenizer.stop_ids if tokenizer else files.stated_eos_ids())),
            max_model_len=integers.get("max_position_embeddings"),
            tokenizer=tokenizer,
            image_processor=ImageProcessor.load(files),
            routing_shape=(num_layers, num_experts) if num_layers and num_experts else None,
            num_layers=num_layers,
            num_outer_tensors=3 if config.get("tie_word_embeddings") is False else 2,
        )


async def model_served_at(url: str, api_key: str | None) -> str:
    """The name or folder that a server loaded its model from."""
    async with aclosing(Connection(url, api_key)) as connection:
        match await connection.call("/v1/models"):
            case {"data": [{"root": str(name)} | {"id": str(name)}, *_]}:
                return name
    raise ModelError("The server lists no model at /v1/models. Give `model`, its name or its folder.")


def _from_transformers(files: ModelFiles, trust_remote_code: bool) -> dict[str, Any]:
    """A config may leave out its class's defaults, and nest its language model under any name."""
    from transformers import AutoConfig

    try:
        with files.in_utf8() as source:
            config = AutoConfig.from_pretrained(
                source, revision=files.revision, trust_remote_code=trust_remote_code
            )
        text_config = config.get_text_config(decoder=True)
    except Exception as error:  # Each config class checks its own fields.
        remedy = ", or give --trust-remote-code to run its code" if "trust_remote_code" in str(error) else ""
        reason = str(error).strip().partition("\n")[0][:200]
        raise ModelError(
            f"The config.json of {files.name!r} gives no vocab_size, and transformers cannot read it "
            f"({reason}). Add the model's own{remedy}."
        ) from None
    names = ("vocab_size", "max_position_embeddings", "num_hidden_layers", "num_experts_per_tok")
    return {name: getattr(text_config, name, None) for name in names}
