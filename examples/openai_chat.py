"""Streams an answer with OpenAI's SDK, from Chat Completions. Arguments: [MODEL [URL]]."""

import sys

from openai import OpenAI

model = sys.argv[1] if len(sys.argv) > 1 else "gpt-5"
url = sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8787"

client = OpenAI(base_url=f"{url}/v1", api_key="unused")  # or your key from the gateway's [keys]

messages = [{"role": "user", "content": "Say hello."}]
for chunk in client.chat.completions.create(model=model, messages=messages, stream=True):
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)
print()
