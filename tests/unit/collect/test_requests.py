"""collect reads a task's request as /v1/responses reads it."""

import pytest

from trueroll.collect.options import TaskOptions
from trueroll.collect.tasks import Task
from trueroll.protocols.responses import ResponsesRequest

COUNT = {"type": "function", "name": "count"}


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": COUNT},
        {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [COUNT]}},
        {"text": {"format": {"type": "json_object"}, "verbosity": "low"}},
        {"reasoning": {"effort": "none"}},
        {"top_k": 5, "stop": ["."], "max_output_tokens": 9, "chat_template_kwargs": {"a": 1}},
    ],
)
def test_a_task_asks_for_what_the_server_would_give(fields):
    request = {"input": "Hi", "tools": [COUNT], **fields}
    body = ResponsesRequest.model_validate(request)
    call = body.to_call()
    params = body.to_params(return_sampling_mask=True, **call.overrides)
    assert TaskOptions.of(request) == TaskOptions(params, call)


def test_a_task_has_the_messages_that_the_server_would_show():
    request = {"input": "Hi", "instructions": "x-anthropic-billing-header: cch=1; Be brief."}
    task = Task(0, "line 1", {"responses_create_params": request})
    assert task.messages == ResponsesRequest.model_validate(request).to_call().messages
    assert task.messages[0]["content"] == "Be brief."


def test_gyms_metadata_fills_in_what_the_request_leaves_out():
    extra_body = '{"top_k": 7, "temperature": 0.1, "max_tokens": 5}'
    metadata = {"extra_body": extra_body, "chat_template_kwargs": '{"enable_thinking": false}'}
    request = {"input": "Hi", "temperature": 0.5, "reasoning": {"effort": "low"}, "metadata": metadata}
    options = TaskOptions.of(request)
    assert (options.params.top_k, options.params.temperature, options.params.max_tokens) == (7, 0.5, 5)
    assert options.call.template_variables == {"reasoning_effort": "low", "enable_thinking": False}
