"""Streams an answer with OpenAI's SDK, from the Responses API. Arguments: [MODEL [URL]]."""

import sys

from openai import OpenAI

model = sys.argv[1] if len(sys.argv) > 1 else "gpt-5"
url = sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8787"

client = OpenAI(base_url=f"{url}/v1", api_key="unused")  # or your key from the gateway's [keys]

for event in client.responses.create(model=model, input="Say hello.", stream=True):
    if event.type == "response.output_text.delta":
        print(event.delta, end="", flush=True)
print()
