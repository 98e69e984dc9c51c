"""One task on smolagents, in its own environment: python smolagents_peer.py code|tools URL TASK."""

import subprocess
import sys

from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent, tool


@tool
def bash(command: str) -> str:
    """Run a command.

    Args:
        command: The command.
    """
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout


kind, url, task = sys.argv[1:]
agent = {"code": CodeAgent, "tools": ToolCallingAgent}[kind]
print(agent([bash], OpenAIModel("gpt-4o", api_base=url, api_key="unused"), max_steps=8).run(task))
