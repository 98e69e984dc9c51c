"""The groups in which `--help` and the manual list a command's flags."""

from typing import Any

from typer.core import TyperCommand

# The flags that most runs of a command need. A command that is not here has so few that they stay one list.
COMMON = {
    "collect": "--model --out -n --max-tokens --seed --reward --env --limit --resume --device --upstream",
    "serve": "--host --port --record --return-sampling-mask --api-key --device --upstream",
    "verify": "--model --device --json",
    "view": "--out --open --model",
}

# Every other flag, in the order in which it is shown. A flag has the same group in every command.
GROUPS = {
    "Tasks": "--prompt-column --answer-column --encoding",
    "Sampling": "--temperature --top-k --top-p --min-p",
    "Failures and restarts": "--retries --timeout --overwrite --allow-code-change",
    "Server": "--served-model-name --trust-network --incremental-streaming-output --max-body-mb "
    "--drain-timeout --log-level",
    "Episodes": "--max-turns --reasoning-history --recognise-turns --episode-memory-mb",
    "Display": "--by --tokenizer",
    "Scoring": "--scorer --assume --allow-rounding",
    "Model": "--device --dtype --lora-modules --max-model-len --logprobs-mode --logits-processors "
    "--enable-return-routed-experts",
    "Tokenizer and template": "--chat-template --parse-control-tokens --trust-remote-code "
    "--skip-tokenizer-init",
    "Speed and memory": "--concurrency --threads --max-num-seqs --max-num-batched-tokens --kv-cache-tokens "
    "--gpu-memory-utilization --mask-memory-mb --enable-prefix-caching --speculative-tokens",
    "Images": "--max-images --max-image-bytes --max-image-pixels --allowed-media-domains "
    "--allowed-local-media-path",
    "Upstreams": "--upstream-kind --upstream-model --upstream-api-key --upstream-timeout --upstream-retries "
    "--upstream-seeds --peer",
    "Other trainers": "--weight-transfer-config --allow-upstream-code --enable-memory-saver --base-gpu-id",
}


class GroupedCommand(TyperCommand):
    """Typer groups flags only in its boxed output, which is slow to import and awkward to search.

    Contexts, formatters and parameters are click's, or in newer releases those of typer's private copy of it.
    """

    def sections(self, ctx: Any) -> dict[str, list[Any]]:
        """The parameters under each heading. A flag that no group names is under the last one."""
        parameters = self.get_params(ctx)
        sections = {"Arguments": [param for param in parameters if param.param_type_name == "argument"]}
        unplaced = {param.opts[0]: param for param in parameters if param.param_type_name == "option"}
        if self.name in COMMON:
            for title, flags in {"Common options": COMMON[self.name], **GROUPS}.items():
                sections[title] = [unplaced.pop(flag) for flag in flags.split() if flag in unplaced]
        sections["Other options" if self.name in COMMON else "Options"] = list(unplaced.values())
        return {title: members for title, members in sections.items() if members}

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, members in self.sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl([record for param in members if (record := param.get_help_record(ctx))])
