from itertools import count
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from worker import TOP_K, TOP_P, Generate, Samples


def start(options: dict[str, Any]) -> Generate:
    pipelines: dict[bool, Any] = {}
    ids = count()

    def pipeline_for(reuse: bool) -> Any:
        if reuse not in pipelines:
            pipelines.clear()
            scheduler = genai.SchedulerConfig()
            scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 1024
            scheduler.enable_prefix_caching = reuse
            properties = {"INFERENCE_NUM_THREADS": options["threads"]}
            pipelines[reuse] = genai.ContinuousBatchingPipeline(
                options["export"], scheduler, "CPU", properties
            )
        return pipelines[reuse]

    def generate(
        prompts: list[list[int]], n: int, new: int, greedy: bool = False, reuse: bool = False
    ) -> Samples:
        pipeline = pipeline_for(reuse)
        config = genai.GenerationConfig(max_new_tokens=new, ignore_eos=True, logprobs=1)
        if not greedy:
            config.do_sample, config.num_return_sequences, config.top_k, config.top_p = True, n, TOP_K, TOP_P
        handles = [
            pipeline.add_request(next(ids), openvino.Tensor(np.array([prompt], np.int64)), config)
            for prompt in prompts
        ]
        while pipeline.has_non_finished_requests():
            pipeline.step()
        outputs = [output for handle in handles for output in handle.read_all()]
        return [(list(output.generated_ids), list(output.generated_log_probs)) for output in outputs]

    return generate
