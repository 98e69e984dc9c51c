"""Two ranks on gloo. tests/peers/test_ranks.py has FSDP2, LoRA and a server."""

from tests.support.ranks import QUIET, check_two_ranks_against_one


def test_two_ranks_draw_and_learn_what_one_does(tiny_chat_model, tmp_path, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    check_two_ranks_against_one(tiny_chat_model, tmp_path, ["ddp-turns", "ddp-split"])
