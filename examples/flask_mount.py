"""The whole gateway inside a Flask app, under /llm, with a callback that counts tokens.

sseproxy demo --serve
flask --app examples/flask_mount.py run
curl http://127.0.0.1:5000/llm/v1/responses --json '{"model": "any", "input": "Hello"}'
curl http://127.0.0.1:5000/tokens
"""

import threading
from collections import Counter

from flask import Flask
from werkzeug.middleware.dispatcher import DispatcherMiddleware

import sseproxy


def create_app(upstream="http://127.0.0.1:8787"):
    app = Flask(__name__)
    tokens, lock = Counter(), threading.Lock()

    def count(record):  # called once per request, however it ended, and from many threads
        if record.tokens:
            with lock:
                tokens[record.model] += record.tokens.input + record.tokens.output

    @app.get("/tokens")
    def tokens_by_model():
        with lock:
            return dict(tokens)

    # Flask's before_request hooks do not run for /llm. Without `identify` or keys, only this machine is answered.
    config = sseproxy.Config.from_dict({"providers": {"demo": {"format": "openai", "base_url": f"{upstream}/v1"}}})
    app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/llm": sseproxy.Gateway(config, on_complete=count)})
    return app
