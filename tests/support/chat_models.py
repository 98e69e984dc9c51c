"""Tokenizers for the chat templates that the trl package ships, and an agent that talks to episodes."""

import functools
import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
from safetensors.numpy import save_file
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.families import random_tensors
from tests.support.images import QWEN_SETTINGS
from tests.support.scripted import ScriptedBackend
from tests.support.tiny import SMOL
from tests.support.towers import tower_config, tower_tensors, write_tower
from trueroll.chat import Tokenizer, add_text, parse_reply
from trueroll.core import Request, Sample, SamplingParams
from trueroll.core.messages import image_part, text_part
from trueroll.core.parts import data_url
from trueroll.host.model_files import ModelFiles
from trueroll.models import ModelConfig

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
ORIGINALS = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
INFO = ScriptedBackend([]).info
DIM = {
    "type": "function",
    "function": {
        "name": "dim",
        "description": "Dim the lights.",
        "parameters": {
            "type": "object",
            "properties": {
                "level": {"type": "number", "description": "From 0 to 1."},
                "fade": {"type": "boolean", "description": "Slowly."},
                "room": {"type": "string", "description": "Where."},
            },
        },
    },
}

_SPECIAL = re.compile(
    r"<[|｜][\w▁/:.]+[|｜]>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|<SPECIAL_\d+>|\[/?[A-Z_]{4,}\]|</?(?:assistant|user)>"
)
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response)>")
# What each family's generation_config.json names as its end tokens.
_STOPS = [
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>", "<end_of_utterance>"),
    *("</assistant>", "<|eot|>", "<|endoftext|>"),
]
_FAMILY_STOPS = {
    "glm": ["<|user|>", "<|observation|>"],
    "phi": ["<|end|>"],
    "inkling": ["<|content_model_end_sampling|>"],
}


def write_tokenizer(folder, template, *, smol=False, adds_bos=False, vision=False, **config):
    """The template's markers on top of single bytes, or on top of SmolLM2's vocabulary.

    With `vision`, a template of Qwen's gets Qwen's image processor, at 4 ids for a small image.
    """
    source = (TEMPLATES / f"{template}.jinja").read_text()
    if smol:
        backend = tokenizers.Tokenizer.from_file(str(ModelFiles(SMOL).require("tokenizer.json")))
    else:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    own = [stop for family, stops in _FAMILY_STOPS.items() if template.startswith(family) for stop in stops]
    stops = [stop for stop in _STOPS if stop in source or stop == "</s>"] + own
    backend.add_special_tokens(sorted({"<s>", *stops, *_SPECIAL.findall(source)}))
    backend.add_tokens([AddedToken(text, normalized=False) for text in sorted(set(_ADDED.findall(source)))])
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [backend.token_to_id(stop) for stop in stops]})
    )
    (folder / "chat_template.jinja").write_text(source)
    if vision:
        ids = {f"{kind}_token_id": backend.token_to_id(f"<|{kind}_pad|>") for kind in ("image", "video")}
        (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_vl", "vision_config": {}} | ids))
        (folder / "preprocessor_config.json").write_text(json.dumps(QWEN_SETTINGS))
    return folder


def write_seeing_model(folder, template, name="qwen3_5", **options):
    """A tiny random Qwen with a vision tower, which chats under this template. Returns its tokenizer."""
    folder = write_tokenizer(folder, template, vision=True, **options)
    tokenizer = Tokenizer.load(folder)
    ids = dict(
        zip(("image_token_id", "video_token_id"), tokenizer.image_processor.placeholder_ids, strict=True)
    )
    text = {"vocab_size": tokenizer.vocab_size, "eos_token_id": tokenizer.token_id("<|im_end|>")}
    write_tower(folder, name)
    config = tower_config(name) | ids
    config["text_config"] |= text | {"max_position_embeddings": 2**16}
    (folder / "config.json").write_text(json.dumps(config))
    decoder = random_tensors(ModelConfig.from_dict(config), seed=0)
    decoder = {key.replace("model.", "model.language_model.", 1): value for key, value in decoder.items()}
    save_file(decoder | tower_tensors(name), folder / "model.safetensors", {"format": "pt"})
    return Tokenizer.load(folder)


def like_llama_2(normalized=False):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens([AddedToken(piece, normalized=normalized) for piece in pieces[:3]])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def theirs(model, **options):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model, **options)


def tokenizer_for(folder, template, **options):
    return Tokenizer.load(write_tokenizer(Path(folder) / template, template, **options))


@pytest.fixture(scope="session")
def smol():
    return Tokenizer.load(SMOL)


@pytest.fixture(scope="session")
def templated(tmp_path_factory):
    """A tokenizer of single bytes for one of trl's templates."""
    return functools.cache(
        lambda name, **options: tokenizer_for(tmp_path_factory.mktemp("t"), name, **options)
    )


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def content(*parts):
    """Texts and `Image`s, as chat's parts."""
    return [text_part(part) if isinstance(part, str) else image_part(data_url(part)) for part in parts]


def call(arguments, name="dim", call_id="call00001"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(message, text="done"):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": text}


def sample_of(ids, finish="stop", prompt=(1,), **fields):
    return Sample(
        prompt_token_ids=prompt,
        token_ids=list(ids),
        logprobs=[-(place + 1) / 8 for place in range(len(ids))],
        logprobs_mode="processed_logprobs",
        finish_reason=finish,
        **fields,
    )


class Agent:
    """Does with `Episodes` what a chat route does, with a scripted reply."""

    def __init__(self, tokenizer, episodes, **defaults):
        self.tokenizer, self.episodes, self.defaults = tokenizer, episodes, defaults

    def ask(self, messages, reply, tools=None, *, stop=(), **options):
        """Returns the assistant's message, and keeps the turn's `prompt`, `ids` and `ref`."""
        self.prompt = self.episodes.begin(messages, tools, stop=stop, **self.defaults | options)
        return self.answer(self.prompt, reply, tools, stop=stop)

    def answer(self, prompt, reply, tools=None, *, stop=(), index=0):
        ids = self.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
        request = Request(prompt.token_ids, SamplingParams(stop=stop))
        finish = "stop" if ids and ids[-1] in self.tokenizer.stop_ids else "length"
        sample = add_text(
            sample_of(ids, finish, request.prompt_ids, index=index, prompt_images=prompt.images),
            self.tokenizer,
            request,
        )
        message = parse_reply(self.tokenizer, request, sample, tools)
        self.committed = sample, request.params, INFO, message
        self.ref = self.episodes.commit(prompt, *self.committed)
        self.episodes.release(prompt)
        self.ids = (*prompt.token_ids, *sample.token_ids)
        self.bundle = {"prompt_token_ids": list(prompt.token_ids), "generation_token_ids": sample.token_ids}
        return message
