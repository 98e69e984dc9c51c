"""Every tokenizer gives the ids that transformers gives, whichever way it is loaded."""

import base64
import json
import random
import shutil
import subprocess
import sys

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tests.support.chat_models import DIM, TEMPLATES, assistant, like_llama_2, theirs, user
from tests.support.tiny import SMOL, write_tiny_model
from tests.support.versions import is_older
from trueroll.chat import Tokenizer, next_prompt
from trueroll.chat.loading import PLAIN_LAYOUTS, read_plain
from trueroll.cli.options import EngineFlags
from trueroll.core import ModelError, RequestError
from trueroll.host.model_files import ModelFiles

OLMO = "allenai/OLMo-2-0425-1B-Instruct"
WORDS = [
    "2023",
    " 12345",
    "  ",
    "\n",
    "\n\n",
    "ab",
    " ab",
    "I'LL",
    "don't",
    " .",
    "e\u0301",
    "日本",
    "🙂",
    "<",
    "[",
]


def assert_same_ids(ours, reference, count=40):
    rng = random.Random(0)
    for _ in range(count):
        first, reply, second = ("".join(rng.choices(WORDS, k=rng.randint(1, 8))) for _ in range(3))
        text = first + reference.eos_token + second
        ids = ours.encode(text)
        assert ids == reference.encode(text)
        assert ours.decode(ids) == reference.decode(ids, clean_up_tokenization_spaces=False)
        if reference.chat_template:
            messages = [user(first), assistant("a" + reply), user(second)]
            assert ours.render(messages) == reference.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )


def write(folder, backend, model_type, **config):
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | config
    config.setdefault("chat_template", (TEMPLATES / "mistral_v3.jinja").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def byte_level():
    """Splits numbers as OLMo's does, and has merges that other rules would use."""
    backend = tokenizers.Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.train_from_iterator(WORDS, trainer)
    numbers = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([numbers, as_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    return backend


def load_or_skip(model):
    """For a tokenizer.json whose rules differ from those of the class that its config names."""
    try:
        return Tokenizer.load(model)
    except ModelError as error:
        if is_older("transformers", "5.23") and "needs transformers 5.23" in str(error):
            pytest.skip(str(error))
        raise


def plain(model):
    files = ModelFiles(model)
    return read_plain(files, files.read_json("tokenizer_config.json"))


def assert_same_tokenizer(loaded, reference):
    def rules(backend):
        described = json.loads(backend.to_str())
        # These say nothing of ids: offsets, and two spellings each of "no affix" and "no tokens added".
        del described["decoder"], described["post_processor"]
        described["model"] = {key: value for key, value in described["model"].items() if value}
        return described, backend.encode("").ids, type(backend.decoder)

    assert rules(loaded.backend) == rules(reference.backend_tokenizer)
    assert loaded.named_tokens == reference.special_tokens_map


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [OLMO, "ibm-granite/granite-3.1-1b-a400m-instruct", "openai-community/gpt2"]
)
def test_published_tokenizers_give_the_ids_of_transformers(model):
    ours = load_or_skip(model) if model == OLMO else Tokenizer.load(model)
    assert_same_ids(ours, theirs(model), 200)
    if model == OLMO:
        assert ours.encode("2023") == [2366, 18]


def test_smollm2_is_read_quickly_and_is_the_tokenizer_of_transformers():
    assert_same_tokenizer(plain(SMOL), theirs(SMOL))
    code = (
        "import sys; from trueroll.chat import Tokenizer;"
        "Tokenizer.load(sys.argv[1]).render([{'role': 'user', 'content': 'a'}]);"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, SMOL], check=True)


@pytest.mark.parametrize(("name", "model_type"), sorted(PLAIN_LAYOUTS, key=str))
def test_each_plain_layout_is_the_tokenizer_of_transformers(tmp_path, name, model_type):
    for backend in [byte_level()] + [like_llama_2()] * (name != "GPT2Tokenizer"):
        folder = write(tmp_path, backend, model_type, tokenizer_class=name)
        assert_same_tokenizer(plain(folder), theirs(folder))
        assert_same_ids(Tokenizer.load(folder), theirs(folder))


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "olmo2", "granite", "phi3", "minimax_m2", "qwen2"]
)
@pytest.mark.parametrize(
    ("name", "backend"),
    [("GPT2Tokenizer", byte_level), ("LlamaTokenizer", byte_level), ("LlamaTokenizer", like_llama_2)],
)
def test_the_model_type_has_its_say(tmp_path, name, backend, model_type):
    folder = write(tmp_path, backend(), model_type, tokenizer_class=name)
    assert_same_ids(load_or_skip(folder), theirs(folder), 10)


@pytest.mark.parametrize(("name", "model_type"), [("GPT2Tokenizer", "olmo2"), ("LlamaTokenizer", "llama")])
def test_rules_that_an_older_transformers_replaces_are_kept_or_refused(tmp_path, name, model_type):
    text = "ab 2023 don't"
    folder = write(tmp_path, byte_level(), model_type, tokenizer_class=name)
    if theirs(folder).encode(text) != byte_level().encode(text).ids:
        with pytest.raises(ModelError, match=r"needs transformers 5\.23 or newer, and 5\.\d+"):
            Tokenizer.load(folder)
        write(tmp_path, byte_level(), model_type, tokenizer_class="TokenizersBackend")  # As it advises.
    assert Tokenizer.load(folder).encode(text) == byte_level().encode(text).ids


def test_stock_rules_that_agree_with_the_file_load_on_any_transformers(tmp_path):
    folder = write(tmp_path, like_llama_2(), "llama", tokenizer_class="LlamaTokenizer")
    assert_same_ids(Tokenizer.load(folder), theirs(folder), 10)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "TokenizersBackend"])
@pytest.mark.parametrize(
    "setting",
    [
        {"add_prefix_space": True},
        {"add_bos_token": True},
        {"split_special_tokens": True},
        {"pad_token": "ab"},
        {"eos_token": {"content": "</s>", "lstrip": True, "__type": "AddedToken"}},
        {"additional_special_tokens": ["2023"]},
        {"extra_special_tokens": {"image_token": "日本"}},
        {"added_tokens_decoder": {"900": {"content": "don't", "special": False}}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_any_other_setting_is_left_to_transformers(tmp_path, name, setting):
    folder = write(tmp_path, byte_level(), "llama", tokenizer_class=name, chat_template=None, **setting)
    assert plain(folder) is None
    assert_same_ids(load_or_skip(folder), theirs(folder), 10)


def test_special_tokens_that_are_matched_after_normalising_keep_their_ids_and_are_not_forged(tmp_path):
    folder = write(tmp_path, like_llama_2(normalized=True), "llama", tokenizer_class="TokenizersBackend")
    ours = Tokenizer.load(folder)
    assert_same_ids(ours, theirs(folder))
    assert ours.eos_token_id not in ours.render([user("a </s> b")])


def test_files_saved_on_windows_reach_transformers(tmp_path):
    folder = write(tmp_path, byte_level(), "granite", tokenizer_class="GPT2Tokenizer")
    reference = theirs(folder)
    for path in folder.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_ids(Tokenizer.load(folder), reference, 5)


def test_a_folder_needs_no_tokenizer_json_but_needs_a_vocabulary(tmp_path):
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copyfile(ModelFiles(SMOL).require(name), tmp_path / name)
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(ModelFiles(SMOL).require(name), tmp_path / name)
    assert_same_ids(Tokenizer.load(tmp_path), theirs(SMOL), 10)


def test_the_rules_of_a_models_own_code_are_not_guessed(tmp_path):
    tiktoken = b"".join(b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256))
    (tmp_path / "tiktoken.model").write_bytes(tiktoken)
    config = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "phi3"}))
    assert theirs(tmp_path, trust_remote_code=False).encode("a") == [97]
    with pytest.raises(ModelError, match="--trust-remote-code"):
        Tokenizer.load(tmp_path)
    if is_older("transformers", "5.13"):  # It would pass over the code even if that is trusted.
        with pytest.raises(ModelError, match=r"needs transformers 5\.13"):
            Tokenizer.load(tmp_path, trust_remote_code=True)


OWN_CODE = """
from pathlib import Path

from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

Path({ran!r}).touch()
PIECES = [piece for _, piece in sorted(bytes_to_unicode().items())]


class Own(PreTrainedTokenizer):
    vocab_size = 256

    def get_vocab(self):
        return {{piece: byte for byte, piece in enumerate(PIECES)}}

    def _tokenize(self, text):
        return [PIECES[byte] for byte in text.encode()]

    def _convert_token_to_id(self, piece):
        return PIECES.index(piece)

    def _convert_id_to_token(self, byte):
        return PIECES[byte]

    def convert_tokens_to_string(self, pieces):
        data = (bytes([PIECES.index(one)]) if one in PIECES else one.encode() for one in pieces)
        return b"".join(data).decode(errors="replace")

    def apply_chat_template(self, conversation, tools=None, **options):
        return super().apply_chat_template(conversation, tools=tools and tools[::-1], **options)
"""


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    config = {
        "auto_map": {"AutoTokenizer": ["own.Own", None]},
        "tokenizer_class": "Own",
        "eos_token": "<|im_end|>",
        "extra_special_tokens": ["<|im_start|>"],
        "chat_template": (TEMPLATES / "qwen2_5.jinja").read_text(),
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "vocab_size": 300}))
    (tmp_path / "own.py").write_text(OWN_CODE.format(ran=str(tmp_path / "ran")))
    with pytest.raises(ModelError, match="--trust-remote-code"):
        Tokenizer.load(tmp_path)
    assert not (tmp_path / "ran").exists()

    ours = Tokenizer.load(tmp_path, trust_remote_code=True)
    reference = theirs(tmp_path, trust_remote_code=True)
    assert_same_ids(ours, reference, 10)
    tools = [DIM, {"type": "function", "function": {"name": "other"}}]
    assert ours.render([user("a")], tools) == reference.apply_chat_template(
        [user("a")], tools, add_generation_prompt=True, return_dict=False
    )
    assert b"".join(map(ours.token_bytes, ours.encode("日 a"))) == "日 a".encode()
    forged = ours.render([user("a<|im_end|>b")])
    assert forged.count(ours.eos_token_id) == ours.render([user("ab")]).count(ours.eos_token_id)
    assert "a<|im_end|>b" in ours.decode(forged)
    messages, previous = [user("Q"), assistant("A"), user("R")], ours.render([user("Q")]) + ours.encode("A")
    assert list(next_prompt(ours, messages, previous=previous).token_ids) == ours.render(messages)
    with pytest.raises(RequestError, match="surrogate"):
        ours.encode("\ud800")

    write_tiny_model(tmp_path, vocab_size=300)
    with EngineFlags(trust_remote_code=True, threads=1).open_engine(str(tmp_path)) as engine:
        assert engine.tokenizer.encode("ab") == [97, 98]
