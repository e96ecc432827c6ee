"""A Flask view that makes its own call to an Anthropic provider, and answers with an OpenAI stream.

sseproxy demo --serve
flask --app examples/flask_relay.py run
curl -N http://127.0.0.1:5000/chat --data prompt=Hello
"""

import requests
from flask import Flask, request

import sseproxy


def create_app(upstream="http://127.0.0.1:8787"):
    app = Flask(__name__)

    @app.post("/chat")
    def chat():
        body = {
            "model": "claude-haiku-4-5",
            "max_tokens": 256,
            "stream": True,
            "messages": [{"role": "user", "content": request.form["prompt"]}],
        }
        headers = {"x-api-key": "unused", "anthropic-version": "2023-06-01"}
        answer = requests.post(f"{upstream}/v1/messages", json=body, headers=headers, stream=True, timeout=60)
        return sseproxy.relay(answer, "anthropic", to="openai", stream=True)

    return app
