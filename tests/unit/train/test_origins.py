"""A batch knows how its tokens were sampled, and refuses a replay that would give other logprobs."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.families import family_folder
from tests.support.rows import run, sampled_rows
from tests.support.training import NUCLEUS, PROMPTS, load, same_bits, start
from trueroll.core import DataError, RequestError
from trueroll.sampling import AdapterLogitsProcessor
from trueroll.train import ExactPolicy, RolloutBatch


def exported(engine, folder, capsys):
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in sampled_rows(engine, NUCLEUS))
    )
    assert run(capsys, "export", folder / "rows.jsonl", "--out", folder / "rows.parquet")[0] == 0
    return folder / "rows.parquet"


@pytest.mark.parametrize("source", ["samples", "rollouts", "parquet"])
def test_a_policy_of_another_dtype_is_refused_by_both_names(tiny_model, tmp_path, capsys, source):
    with start(tiny_model, "bfloat16") as engine:
        given = {
            "samples": (engine.generate(PROMPTS, NUCLEUS), NUCLEUS),
            "rollouts": (sampled_rows(engine, NUCLEUS),),
            "parquet": (exported(engine, tmp_path, capsys),),
        }[source]
    make, model = getattr(RolloutBatch, f"from_{source}"), load(tiny_model)
    batch = make(*given)
    assert same_bits(ExactPolicy(model, "bfloat16")(batch).logprobs, batch.logprobs)
    with pytest.raises(DataError, match="sampled in bfloat16 and the policy computes in int16"):
        ExactPolicy(model)(batch)
    assert not same_bits(ExactPolicy(model)(make(*given, strict=False)).logprobs, batch.logprobs)


def test_an_export_that_names_no_dtype_still_trains(tiny_model, tmp_path, capsys):
    with start(tiny_model, "bfloat16") as engine:
        path = exported(engine, tmp_path, capsys)
    table = pq.read_table(path)
    turn = pa.struct([field for field in table["turns"].type.value_type if field.name != "dtype"])
    turns = pa.array(table["turns"].to_pylist(), pa.list_(turn))
    pq.write_table(table.drop_columns("turns").append_column("turns", turns), path)
    batch = RolloutBatch.from_parquet(path)
    assert same_bits(ExactPolicy(load(tiny_model), "bfloat16")(batch).logprobs, batch.logprobs)


class Halved(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params):
        return lambda output_ids, logits: logits / 2


def test_samples_of_a_processor_that_takes_no_arguments_are_refused(tiny_model):
    with start(tiny_model, logits_processors=[Halved]) as engine:
        samples = engine.generate(PROMPTS, NUCLEUS)
    with pytest.raises(DataError, match="sampled with logits processors"):
        RolloutBatch.from_samples(samples, NUCLEUS)
    assert len(RolloutBatch.from_samples(samples, NUCLEUS, strict=False)) == len(PROMPTS)


def test_a_packed_batch_is_given_only_to_a_model_that_keeps_its_sequences_apart(tiny_model):
    with start(tiny_model) as engine:
        batch = RolloutBatch.from_samples(engine.generate(PROMPTS, NUCLEUS), NUCLEUS, packed=True)
    assert batch.model_inputs(load(tiny_model))["input_ids"] is batch.input_ids
    with pytest.raises(RequestError, match="packed=False"):
        batch.model_inputs(load(family_folder("qwen3_next")))
    with pytest.raises(RequestError, match=r"model_inputs\(model\)"):
        batch.model_inputs()
