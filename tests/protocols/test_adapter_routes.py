"""Adapters through each protocol's own routes and names."""

import pytest

from tests.support.adapters import write_adapter
from tests.support.collecting import read_jsonl, write_jsonl
from tests.support.routes import MESSAGES, ROUTES, outcome_of, request_for
from tests.support.served import serve_process, serving
from trueroll import Engine, SamplingParams
from trueroll.chat import Tokenizer
from trueroll.chat.local import local_tokenizer

pytestmark = pytest.mark.slow

SEEDED = {"max_tokens": 4, "seed": 7, "top_p": 0.9, "ignore_eos": True}
AGENT = "/episodes/e/v1/chat/completions"


@pytest.fixture(scope="module")
def folders(tiny_chat_model, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), tiny_chat_model, seed) for seed in (1, 2)]


@pytest.fixture(scope="module")
def engine(tiny_chat_model):
    with Engine(tiny_chat_model, threads=1) as engine:
        yield engine


@pytest.fixture
def server(engine):
    with serving(engine, engine.tokenizer, return_sampling_mask=True, served_model_names=("base",)) as server:
        yield server
    for name in engine.info.adapters:
        engine.remove_adapter(name)


def ask(server, path, name):
    body = request_for(path, server.backend.tokenizer.render(MESSAGES), **SEEDED)
    return server.http.post(path, json=body | {"lora_path" if path == "/generate" else "model": name})


def test_every_route_samples_from_the_adapter_that_it_names_until_it_is_unloaded(server, engine, folders):
    assert ask(server, AGENT, "gpt-4o").status_code == 200
    load = {"lora_name": "sql", "lora_path": folders[0]}
    assert server.http.post("/v1/load_lora_adapter", json=load).text.startswith("Success")
    cards = [(card["id"], card["root"], card["parent"]) for card in server.get("/v1/models")["data"]]
    assert cards == [("base", engine.info.model, None), ("sql", folders[0], "base")]
    [base], [wanted] = (
        engine.generate(MESSAGES, SamplingParams(**SEEDED), lora_name=n) for n in (None, "sql")
    )
    assert base.logprobs != wanted.logprobs
    names = [*((path, "sql") for path in (*ROUTES, AGENT)), ("/v1/chat/completions", "base:sql")]
    for path, name in names:
        assert outcome_of(path, ask(server, path, name).json()) == (wanted.token_ids, wanted.logprobs), path
    assert outcome_of(AGENT, ask(server, AGENT, "base").json())[1] == base.logprobs
    assert server.http.post("/v1/unload_lora_adapter", json=load).status_code == 200
    for path, name in [*names, (AGENT, "gpt-4o")]:
        assert ask(server, path, name).status_code == (400 if path == "/generate" else 404), path
    assert server.http.post("/v1/unload_lora_adapter", json=load).status_code == 400


def test_a_name_in_use_is_replaced_only_where_its_client_means_that(server, engine, folders):
    first, second = ({"lora_name": "sql", "lora_path": folder} for folder in folders)
    assert server.post("/load_lora_adapter", first)["loaded_adapters"] == {"sql": folders[0]}
    before = engine.fingerprint("sql")
    refused = server.http.post("/v1/load_lora_adapter", json=second)
    assert (refused.status_code, engine.fingerprint("sql")) == (400, before)
    assert "has already been loaded" in refused.text
    server.http.post("/v1/load_lora_adapter", json=second | {"load_inplace": True}).raise_for_status()
    assert engine.fingerprint("sql") != before
    for path in ("/load_lora_adapter", "/skyrl/v1/load_lora_adapter"):
        assert server.post(path, first)["status"] == "ok"
    assert engine.fingerprint("sql") == before
    assert server.post("/unload_lora_adapter", first)["loaded_adapters"] == {}
    assert server.http.post("/unload_lora_adapter", json=first).json()["success"] is False


def test_a_failed_load_never_leaves_its_name_to_the_base(server, tmp_path):
    failed = server.http.post("/load_lora_adapter", json={"lora_name": "sql", "lora_path": str(tmp_path)})
    assert failed.status_code == 400
    assert "has no adapter_config.json" in failed.json()["error_message"]
    assert ask(server, AGENT, "sql").status_code == 404


def test_the_command_serves_an_adapter_as_the_model_and_others_beside_it(folders):
    with serve_process(
        folders[0], "--lora-modules", f"b={folders[1]}", "--api-key", "k", "--return-sampling-mask"
    ) as (_, http, _):
        assert http.post("/v1/unload_lora_adapter", json={"lora_name": "b"}).status_code == 401
        body = request_for(ROUTES[3], (), **SEEDED)
        for model, folder in zip((None, "b"), folders, strict=True):
            answer = http.post(ROUTES[3], json=body | {"model": model}, headers={"x-api-key": "k"}).json()
            with Engine(folder, threads=1) as engine:
                assert (
                    outcome_of(ROUTES[3], answer)[1]
                    == engine.generate(MESSAGES, SamplingParams(**SEEDED))[0].logprobs
                )


def test_collect_and_verify_take_an_adapter(trueroll, folders, tmp_path):
    tasks, out = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "Hi"}]), tmp_path / "out.jsonl"
    trueroll("collect", tasks, "--model", folders[0], "--out", out, "--max-tokens", 4, "--threads", 1)
    assert len(read_jsonl(out)) == 1
    assert "EXACT: every" in trueroll("verify", out, "--model", folders[0])[1]
    assert "other weights" in trueroll("verify", out, "--model", folders[1])[1]


def test_an_adapters_own_tokenizer_outranks_its_bases(engine, tiny_chat_model, tmp_path):
    from transformers import AutoTokenizer

    saved = AutoTokenizer.from_pretrained(tiny_chat_model)
    saved.chat_template = "Asked: {{ messages[0].content }}"
    saved.save_pretrained(write_adapter(tmp_path, tiny_chat_model))
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.render(MESSAGES) == engine.tokenizer.encode("Asked: Name a colour.")
    assert tokenizer.stop_ids == engine.tokenizer.stop_ids
    assert local_tokenizer(str(tmp_path)).render(MESSAGES) == tokenizer.render(MESSAGES)
