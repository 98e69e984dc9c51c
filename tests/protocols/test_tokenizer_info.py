"""GET /tokenizer_info, as lm-eval's remote tokenizer uses it."""

import pytest
from transformers import AutoTokenizer

from tests.support.chat_clients import scripted_server
from tests.support.tiny import SMOL
from trueroll.chat import Tokenizer


def test_it_has_transformers_special_tokens_and_template(smol_tokenizer):
    reference = AutoTokenizer.from_pretrained(SMOL)
    with scripted_server(smol_tokenizer) as server:
        info = server.get("/tokenizer_info")
    for name in ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template"):
        assert info[name] == getattr(reference, name)


def test_it_has_the_template_that_the_server_was_given():
    with scripted_server(Tokenizer.load(SMOL, "{{ messages[0].content }}")) as server:
        assert server.get("/tokenizer_info")["chat_template"] == "{{ messages[0].content }}"


def test_lm_evals_remote_tokenizer_agrees_with_transformers(smol_tokenizer):
    lm_eval = pytest.importorskip("lm_eval.utils")
    reference, messages = AutoTokenizer.from_pretrained(SMOL), [{"role": "user", "content": "Naïve 東京?"}]
    with scripted_server(smol_tokenizer) as server:
        assert lm_eval.check_remote_tokenizer_support(f"{server.url}/v1/completions")
        remote = lm_eval.RemoteTokenizer(f"{server.url}/v1/completions")
        assert (remote.eos_token_id, remote.bos_token_id) == (reference.eos_token_id, reference.bos_token_id)
        text = remote.apply_chat_template(messages)
        assert text == reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert remote.encode(text) == reference.encode(text, add_special_tokens=False)
        assert remote.decode(remote.encode(text)) == text
