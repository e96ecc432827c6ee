"""Streams an answer with Google's SDK. Arguments: [MODEL [URL]]."""

import sys

from google import genai

model = sys.argv[1] if len(sys.argv) > 1 else "gemini-2.5-flash"
url = sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8787"

client = genai.Client(http_options={"base_url": url}, api_key="unused")  # or your key from the gateway's [keys]

for chunk in client.models.generate_content_stream(model=model, contents="Say hello."):
    print(chunk.text or "", end="", flush=True)
print()
