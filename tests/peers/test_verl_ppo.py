"""verl's own `main_ppo` trains on Ray for three steps. Only the GPU platform is stubbed."""

import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.families import write_family
from tests.support.verl import JOB, PYTHON, run_verl

pytestmark = [pytest.mark.timeout(1800), pytest.mark.skipif(not PYTHON, reason="Set TRUEROLL_VERL_PYTHON.")]
STEPS = [1, 2, 3]
DENSE = {"name": "yarn", "architectures": ["Qwen3ForCausalLM"]}
EXPERTS = {"name": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
TEXTS = ["Hi", "Why is that?", "Name a colour.", "Count to three, please."]
SETTINGS = [
    "algorithm.adv_estimator=grpo",
    "data.train_batch_size=4",
    "data.max_prompt_length=128",
    "data.max_response_length=8",
    "data.shuffle=false",
    "data.dataloader_num_workers=0",
    f"reward.custom_reward_function.path={JOB / 'observer.py'}",
    "reward.custom_reward_function.name=reward",
    "reward.num_workers=1",
    "trainer.device=cpu",
    "trainer.logger=[console,file]",
    "trainer.total_training_steps=3",
    "trainer.val_before_train=false",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    "ray_kwargs.ray_init.num_cpus=12",  # Ray only counts these.
    "ray_kwargs.ray_init.include_dashboard=false",
    "ray_kwargs.ray_init.object_store_memory=200000000",
    "ray_kwargs.ray_init._node_ip_address=127.0.0.1",
]
WORKER_SETTINGS = [
    "rollout.name=trueroll",
    "rollout.tensor_model_parallel_size=1",
    "rollout.n=4",
    "rollout.temperature=0.8",
    "rollout.full_determinism=true",
    "rollout.agent.num_workers=1",
    "rollout.log_prob_micro_batch_size_per_gpu=2",
    "ref.log_prob_micro_batch_size_per_gpu=8",
    "actor.strategy=trueroll",
    "actor.optim.lr=1e-6",
    "actor.entropy_coeff=0.01",
    "actor.ppo_mini_batch_size=4",
    "actor.ppo_micro_batch_size_per_gpu=4",
]


@dataclass
class Run:
    metrics: list[dict]
    micro_batches: list[dict]

    def bits(self, name, step):
        return [bits for batch in self.micro_batches if batch["step"] == step for bits in batch[name]]

    def metric(self, name):
        return [step[name] for step in self.metrics]


def main_ppo(home, worker_settings, settings=(), model=DENSE, ranks=1):
    folder = write_family(home / "model", tokenizer=True, **model)
    row = {"data_source": "test", "reward_model": {"ground_truth": ""}}
    rows = [
        row | {"prompt": [{"role": "user", "content": text}], "extra_info": {"index": index}}
        for index, text in enumerate(TEXTS)
    ]
    pq.write_table(pa.Table.from_pylist(rows), home / "tasks.parquet")
    worker_settings = [f"model.path={folder}", *WORKER_SETTINGS, *worker_settings]
    settings = [
        *SETTINGS,
        f"data.train_files={home}/tasks.parquet",
        f"data.val_files={home}/tasks.parquet",
        f"hydra.run.dir={home}",
        f"trainer.default_local_dir={home}/checkpoints",
        f"trainer.n_gpus_per_node={ranks}",
        f"ray_kwargs.ray_init.num_gpus={ranks}",
        *(f"actor_rollout_ref.{setting}" for setting in worker_settings),
        *settings,
    ]
    overrides = (f"++{setting}" for setting in settings)
    env = {"VERL_FILE_LOGGER_PATH": str(home / "metrics.jsonl")}
    run_verl(home, "-m", "verl.trainer.main_ppo", *overrides, modules=["observer"], **env)
    metrics = [line["data"] for line in read_lines(home / "metrics.jsonl")]
    return Run(metrics, [line for path in home.glob("rank-*.jsonl") for line in read_lines(path)])


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """verl's own actor, in float32."""
    settings = [
        "actor.strategy=fsdp2",
        "actor.fsdp_config.mixed_precision.param_dtype=fp32",
        "actor.fsdp_config.use_torch_compile=false",
        "model.override_config.attn_implementation=sdpa",
        "model.use_remove_padding=false",
    ]
    return main_ppo(tmp_path_factory.mktemp("stock"), settings)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """With a reference, offload and checkpoints, and micro-batches that are limited by their tokens."""
    settings = [
        "actor.use_kl_loss=true",
        "actor.use_dynamic_bsz=true",
        "actor.ppo_max_token_len_per_gpu=200",
        "actor.fsdp_config.param_offload=true",
        "actor.fsdp_config.optimizer_offload=true",
    ]
    return main_ppo(tmp_path_factory.mktemp("two_ranks"), settings, ["trainer.save_freq=2"], ranks=2)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A mixture of experts that is loaded in bfloat16, and sampled with filters."""
    settings = [
        "actor.use_kl_loss=true",
        "actor.fsdp_config.model_dtype=bf16",
        "rollout.top_k=50",
        "rollout.top_p=0.9",
        "rollout.logprobs_mode=unfiltered_logprobs",
    ]
    return main_ppo(tmp_path_factory.mktemp("experts"), settings, model=EXPERTS)


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """Over a bfloat16 base, which is also the reference. verl skips its pass for the old logprobs."""
    settings = [
        "actor.use_kl_loss=true",
        "actor.fsdp_config.model_dtype=bf16",
        "model.lora_rank=4",
        "model.lora.merge=true",
    ]
    bypass = "algorithm.rollout_correction.bypass_mode=true"
    tied = DENSE | {"tie_word_embeddings": True}
    return main_ppo(tmp_path_factory.mktemp("lora"), settings, [bypass], model=tied, ranks=2)


@pytest.fixture(params=["two_ranks", "experts", "lora"])
def exact(request):
    return request.getfixturevalue(request.param)


def test_the_rollout_and_both_passes_of_the_actor_have_the_same_bits(exact):
    for step in STEPS:
        sampled = exact.bits("rollout_log_probs", step)
        assert len(sampled) > 100
        assert exact.bits("old_log_probs", step) == exact.bits("log_probs", step) == sampled
    assert exact.metric("actor/trueroll/exact_fraction") == [1, 1, 1]
    assert exact.metric("actor/ppo_kl") == [0, 0, 0]


def test_the_sampler_starts_with_the_bits_of_the_reference_and_small_steps_move_it_away(exact):
    is_same = [exact.bits("rollout_log_probs", step) == exact.bits("ref_log_prob", step) for step in STEPS]
    assert is_same == [True, False, False]


def test_the_stock_actor_still_trains_and_is_not_exact(stock):
    for step in STEPS:
        assert stock.bits("log_probs", step) != stock.bits("rollout_log_probs", step)


def test_two_ranks_have_the_loss_and_the_gradient_of_the_stock_actor_on_one(two_ranks, stock):
    # The first step has the same samples, and no KL to the reference.
    assert sorted(two_ranks.bits("rollout_log_probs", 1)) == sorted(stock.bits("rollout_log_probs", 1))
    for name in ("actor/entropy", "actor/loss", "actor/grad_norm"):
        # int16 moves single logprobs of this model by up to 0.04 from those of float32.
        assert two_ranks.metric(name)[0] == pytest.approx(stock.metric(name)[0], rel=0.01)


def test_a_prompts_samples_on_a_rank_share_a_micro_batch(two_ranks, experts):
    for run in (two_ranks, experts):
        places = [
            (batch["step"], batch["rank"], prompt)
            for batch in run.micro_batches
            for prompt in set(map(tuple, batch["prompts"]))
        ]
        assert len(places) == len(set(places))


def test_a_filter_that_the_actor_cannot_replay_stops_the_job_at_its_start(tmp_path):
    with pytest.raises(AssertionError, match=r"rollout\.top_p is 0\.9; set it to 1"):
        main_ppo(tmp_path, ["rollout.top_p=0.9"])
