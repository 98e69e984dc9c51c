"""The warnings that a turn may carry in its reply and its record, and what the log says of each."""

_DESCRIBE_IT = "Describe it in a response_template in tokenizer_config.json."

WARNINGS = {
    "system_folded": "The chat template takes one system message only. Later ones join their neighbours.",
    "template_ignores_tools": (
        "The chat template ignores `tools`: the model knows only what the messages say of them. "
        "Give --chat-template with one that supports tools."
    ),
    "calls_not_parsed": f"The model writes tool calls in an unknown notation. {_DESCRIBE_IT}",
    "reasoning_not_parsed": (
        f"The model marks its reasoning in an unknown way, so a reply's content may hold it. {_DESCRIBE_IT}"
    ),
    "other_terminator": "A reply ended on another token than the chat template writes. Its ids are kept.",
    "twin_parent": "A turn goes on from one of several samples that have the very same ids.",
    "tidied_parent": "An agent has tidied a tool call. The model sees the call as it was sampled.",
    "hosted_tools_left_out": "The model is not shown hosted tools, such as web search.",
    "tool_grammar_not_enforced": "A custom tool has a grammar. The model is shown it, and may break it.",
    "strict_not_enforced": "A tool is `strict`, which holds only under a forced call or a response format.",
    "thinking_budget_not_enforced": (
        "A request has a thinking budget, which only the template sees. To enforce it, start the server with "
        "the ThinkingBudget logits processor."
    ),
    "is_error_not_shown": "A tool's result is marked as an error. The model sees its text, and not the mark.",
    "extra_calls_left_out": "Under `parallel_tool_calls: false`, only a reply's first call is returned.",
    "base_model_answered": "A request names a model that no upstream serves. The base model answers it.",
}
