"""Different weights never share a label."""

from tests.support.adapters import write_adapter
from tests.support.engines import prompt, seeded, small_engine
from tests.support.tiny import write_tiny_model
from trueroll.control.labels import Labels, version_asked_for


def test_a_version_that_other_weights_have_had_gets_a_count():
    labels = Labels("default", "launch")
    sent = [
        (None, "a"),
        ("7", "b"),
        (None, "c"),
        ("7", "d"),
        ("7", "d"),
        ("7", "b"),
        ("a+b", "e"),
        (None, "f"),
    ]
    given = [labels.assign(version, weights) for version, weights in sent]
    assert given == ["default+1", "7", "7+1", "7+2", "7+2", "7", "a+b", "a+b+1"]
    assert list(map(version_asked_for, ("7", "7+2", "a+b"))) == ["7", "7", "a+b"]


def test_the_engine_labels_each_update_and_each_load_of_an_adapter(tiny_model, tmp_path):
    other = write_tiny_model(tmp_path / "other", seed=1)
    adapters = [write_adapter(tmp_path / str(seed), tiny_model, seed) for seed in (1, 2)]

    def label(lora_name=None):
        return (
            engine.generate(prompt(5), seeded(max_tokens=1), lora_name=lora_name)[0]
            .weight_versions[0]
            .version
        )

    with small_engine(tiny_model, lora_modules={"policy": adapters[0]}) as engine:
        assert (label(), label("policy")) == ("default", "default")
        engine.add_adapter("policy", adapters[1], replace=True)
        assert (label(), label("policy")) == ("default", "default#2")
        engine.update_weights(other)
        assert (label(), label("policy")) == ("default+1", "default+1#2")
        engine.remove_adapter("policy")
        engine.add_adapter("policy", adapters[0])
        engine.update_weights(tiny_model, version="1")
        engine.update_weights(other, version="1")
        assert (label(), label("policy")) == ("1+1", "1+1#3")
