"""Episodes with images on the engine, from the client's request to `trueroll verify`."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import PIL.Image
import pytest

from tests.support.chat_clients import sdk_options
from tests.support.chat_models import content, user, write_seeing_model
from tests.support.commands import run_main
from tests.support.faults import Faults
from tests.support.images import png, saved, smolvlm_folder
from tests.support.served import serve_process, serving, wait_until
from trueroll import Engine
from trueroll.rollouts import read_rollouts


def test_two_turns_with_two_images_on_smolvlm_are_one_exact_row(tmp_path, capsys):
    model = smolvlm_folder(tmp_path / "model", weights=True, do_image_splitting=False)
    red, blue = (saved(PIL.Image.new("RGB", (64, 48), colour)) for colour in ("red", "blue"))
    (tmp_path / "blue.png").write_bytes(blue.data)
    by_path = [{"type": "image_url", "image_url": {"url": (tmp_path / "blue.png").as_uri()}}]
    record, messages = tmp_path / "rollouts.jsonl", []
    flags = ("--record", record, "--max-model-len", "512", "--allowed-local-media-path", tmp_path)
    flags += ("--max-body-mb", "1")
    with serve_process(model, *flags) as (server, http, _):
        client = openai.OpenAI(**sdk_options(f"{http.base_url}/episodes/e/v1"))
        for shown in (content(red), by_path):
            messages.append(user([*shown, *content("What colour is this image?")]))
            reply = client.chat.completions.create(
                model="", messages=messages, max_tokens=8, temperature=0.2, seed=0
            )
            messages.append(reply.choices[0].message)
        assert http.post("/tokenize", json={"prompt": "a" * 2**20}).status_code == 413
        server.send_signal(signal.SIGTERM)
        server.wait()

    assert "red" in messages[1].content
    [rollout] = read_rollouts(record)
    assert (rollout.breaks, [span.image for span in rollout.turns[1].images]) == ([], [red, blue])
    code, out, _ = run_main(capsys, "verify", record, "--model", model, "--json")
    assert (code, json.loads(out)["verdict"]) == (0, "exact")


@pytest.mark.parametrize("updates", [False, True])
def test_a_turn_with_an_image_goes_on_after_a_pause(tmp_path, monkeypatch, updates):
    write_seeing_model(tmp_path, "qwen3_5_think")
    body = {"messages": [user(content(png(), "Q"))], "max_tokens": 150, "ignore_eos": True, "seed": 1}
    body |= {"return_token_ids": True, "extra_args": {"fault": "slow"}}
    monkeypatch.setattr(Faults, "crawling", True)
    with (
        Engine(tmp_path, threads=1, max_model_len=512, logits_processors=[Faults]) as engine,
        ThreadPoolExecutor() as pool,
        serving(engine, engine.tokenizer) as server,
    ):
        held = pool.submit(server.post, "/episodes/held/v1/chat/completions", body)
        wait_until(lambda: engine.stats().generated_tokens >= 2)
        server.post("/pause")
        if updates:
            server.post("/update_weights_from_disk", {"model_path": str(tmp_path), "weight_version": "1"})
        assert not held.done()
        Faults.crawling = False
        server.post("/resume")
        [resumed] = held.result()["choices"]
        [direct] = server.post("/episodes/direct/v1/chat/completions", body)["choices"]
        rows = (server.post(f"/episodes/{name}/close", {})["rows"][0] for name in ("held", "direct"))
        spans, expected = (row["response"]["output"][-1]["prompt_images"] for row in rows)
    assert resumed["message"]["generation_log_probs"] == direct["message"]["generation_log_probs"]
    assert (resumed["token_ids"], spans) == (direct["token_ids"], expected)
