"""Two ranks on gloo, in the combinations that the default suite leaves out."""

from tests.support.ranks import QUIET, check_two_ranks_against_one
from tests.support.served import serve_process

CASES = ["ddp", "ddp-lora", "ddp-lora-server", "fsdp-turns", "fsdp-lora", "fsdp-server"]
CASES += ["ddp-rloo-split", "fsdp-split", "fsdp-rloo-lora-split"]


def test_two_ranks_draw_and_learn_what_one_does(tiny_chat_model, tmp_path, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    with serve_process(tiny_chat_model, "--dtype", "int16") as (_, http, _):
        check_two_ranks_against_one(tiny_chat_model, tmp_path, CASES, str(http.base_url))
