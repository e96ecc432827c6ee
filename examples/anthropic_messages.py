"""Streams an answer with Anthropic's SDK. Arguments: [MODEL [URL]]."""

import sys

from anthropic import Anthropic

model = sys.argv[1] if len(sys.argv) > 1 else "claude-haiku-4-5"
url = sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8787"

client = Anthropic(base_url=url, api_key="unused")  # or your key from the gateway's [keys]

messages = [{"role": "user", "content": "Say hello."}]
with client.messages.stream(model=model, messages=messages, max_tokens=256) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)
print()
