"""A Flask app that lets its own users call models, and bills each of them.

sseproxy demo --serve
flask --app examples/flask_billing.py run
curl -u ada:made-up http://127.0.0.1:5000/llm/v1/responses --json '{"model": "any", "input": "Hello"}'
curl -u ada:made-up http://127.0.0.1:5000/balance
"""

import threading

from flask import Flask, abort, g, request
from werkzeug.security import check_password_hash, generate_password_hash

import sseproxy


def create_app(upstream="http://127.0.0.1:8787"):
    app = Flask(__name__)
    passwords = {name: generate_password_hash("made-up") for name in ("ada", "bob")}  # your own users go here
    balances, lock = {"ada": 5.00, "bob": 0.00}, threading.Lock()

    @app.before_request
    def log_in():
        login = request.authorization
        if not (
            login and login.username in passwords and check_password_hash(passwords[login.username], login.password)
        ):
            abort(401)
        g.user = login.username

    def vet(incoming):  # runs inside the view, so `g` is at hand
        incoming.user = g.user  # never the body's `user`, which the client chooses
        if balances[g.user] <= 0:
            raise sseproxy.Refused(402, "Your balance is used up.")

    def bill(record):  # runs after the last byte, when Flask's request is gone
        if record.usd is None:
            app.logger.warning("The cost of request %s by %s is unknown", record.id, record.user)
        elif record.usd:
            with lock:
                balances[record.user] -= record.usd

    tables = {
        "providers": {"demo": {"format": "openai", "base_url": f"{upstream}/v1"}},
        "prices": {"demo/*": {"input": 3, "output": 15}},  # dollars per million tokens
    }
    gateway = sseproxy.Gateway(sseproxy.Config.from_dict(tables), on_request=vet, on_complete=bill)

    @app.post("/llm/<path:rest>")
    def llm(rest):
        return gateway.handle(request, rest)

    @app.get("/balance")
    def balance():
        return {"usd": balances[g.user]}

    return app
