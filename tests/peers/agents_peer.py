"""An ordinary openai-agents program. It knows nothing of trueroll: OPENAI_BASE_URL points it there."""

import asyncio
import json
import sys
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_api

called = []


@function_tool
def weather(city: Literal["Paris", "Oslo"]) -> str:
    """Today's weather in a city."""
    called.append(city)
    return f"It is sunny in {city}."


async def main(api, how):
    set_default_openai_api(api)
    settings = ModelSettings(
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=200,
        extra_body={"stop": ["."]},  # A small model rambles, and the SDK raises on a reply that is cut.
    )
    agent = Agent(name="Forecaster", instructions="Use the tool.", tools=[weather], model_settings=settings)
    history = []
    for question in ("What is the weather in Paris?", "And in Oslo?"):
        history.append({"role": "user", "content": question})
        if how == "streamed":
            result = Runner.run_streamed(agent, history)
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, history)
        history = result.to_input_list()
    print(json.dumps({"called": called, "answer": result.final_output}))


asyncio.run(main(*sys.argv[1:]))
