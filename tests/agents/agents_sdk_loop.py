"""A tool loop with the Agents SDK, chained by `previous_response_id`. Arguments: stream or json, and the prompt."""

import asyncio
import sys
from pathlib import Path

from agents import Agent, Runner, function_tool


@function_tool
def read_file(file_path: str) -> str:
    """Reads a file."""
    return Path(file_path).read_text()


async def main(mode, prompt):
    agent = Agent(name="reader", instructions="Follow the files.", model="fast", tools=[read_file])
    if mode == "stream":
        result = Runner.run_streamed(agent, prompt, auto_previous_response_id=True)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, prompt, auto_previous_response_id=True)
    print(result.final_output)


asyncio.run(main(*sys.argv[1:]))
