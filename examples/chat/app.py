"""A chat app with logins, history and a daily budget for each user. docs/flask.md explains it."""

import os
import secrets
import sqlite3
from contextlib import closing
from pathlib import Path

from flask import Flask, redirect, render_template, request, url_for
from flask_login import LoginManager, UserMixin, current_user, login_required, login_user, logout_user
from flask_wtf import CSRFProtect
from werkzeug.security import check_password_hash, generate_password_hash

import sseproxy
from sseproxy.flask import SSEProxy
from sseproxy.testing import FakeProvider

app = Flask(__name__)
app.config.update(USD_PER_DAY=0.50, SESSION_COOKIE_SAMESITE="Lax", WTF_CSRF_TIME_LIMIT=None, MAX_CONTENT_LENGTH=100_000)
app.config.from_prefixed_env()  # such as FLASK_USD_PER_DAY=2
Path(app.instance_path).mkdir(mode=0o700, exist_ok=True)


def sql(statement, *values):
    with closing(sqlite3.connect(Path(app.instance_path, "chat.db"))) as db, db:
        db.row_factory = sqlite3.Row
        return db.execute(statement, values).fetchall()


sql("CREATE TABLE IF NOT EXISTS users (name TEXT PRIMARY KEY, password_hash TEXT)")
sql("CREATE TABLE IF NOT EXISTS turns (user TEXT, key TEXT, question TEXT, answer TEXT, PRIMARY KEY (user, key))")
sql("CREATE TABLE IF NOT EXISTS secret AS SELECT ? AS value", secrets.token_hex())  # one for all workers
app.secret_key = app.secret_key or sql("SELECT value FROM secret")[0]["value"]

CSRFProtect(app)
logins = LoginManager(app)
logins.login_view, logins.login_message = "login", None


class Account(UserMixin):
    def __init__(self, name):
        self.id = name


@logins.user_loader
def load_account(name):
    return Account(name) if sql("SELECT 1 FROM users WHERE name = ?", name) else None


@app.route("/login", methods=["GET", "POST"])
def login():
    if request.method != "POST":
        return render_template("page.html")
    name, password = request.form["name"].strip().lower(), request.form["password"]
    if "register" in request.form:
        if not (name.isalnum() and len(name) <= 40 and len(password) >= 8):
            return render_template("page.html", error="Use letters and digits, and a password of 8 or more."), 400
        if not sql("INSERT OR IGNORE INTO users VALUES (?, ?) RETURNING 1", name, generate_password_hash(password)):
            return render_template("page.html", error="That name is taken."), 409
    users = sql("SELECT password_hash FROM users WHERE name = ?", name)
    if not (users and check_password_hash(users[0]["password_hash"], password)):
        return render_template("page.html", error="The name or the password is wrong."), 401
    login_user(Account(name))
    return redirect(url_for("chat"), 303)


@app.post("/logout")
def logout():
    logout_user()
    return redirect(url_for("login"), 303)


if model := os.environ.get("CHAT_MODEL"):  # such as ollama/llama3.2 or deepseek/deepseek-chat
    provider = model.partition("/")[0]
    key_variable = f"{provider.upper()}_API_KEY"
    settings = {"api_key_env": key_variable} if key_variable in os.environ else {}  # a local server needs no key
    app.config["SSEPROXY"] = {"providers": {provider: settings}, "models": {"chat": model}}
elif "SSEPROXY" not in app.config:
    fake = FakeProvider(repeat=True)
    fake.says("This answer is scripted, and comes slowly. Reload the page or press Stop while it runs. " * 3, pace=0.15)
    fake.cuts("Every second answer is cut on purpose, right in the", pace=0.15)
    app.config["SSEPROXY"] = fake.config()

llm = SSEProxy(app)
app.register_blueprint(llm.api, url_prefix="/llm")


@llm.identify
def identify(request):
    if current_user.is_authenticated:
        return sseproxy.User(current_user.id, models=["chat"], usd_per_day=app.config["USD_PER_DAY"])
    return None


def history():
    return sql("SELECT * FROM turns WHERE user = ? ORDER BY rowid DESC LIMIT 50", current_user.id)[::-1]


@app.get("/")
@login_required
def chat():
    return render_template("page.html", turns=history())


@app.post("/")
@login_required
def ask():
    question, key = request.form["question"], secrets.token_hex(16)
    messages = []
    for turn in history():
        if turn["answer"]:
            messages.append({"role": "user", "content": turn["question"]})
            messages.append({"role": "assistant", "content": turn["answer"]})
    messages.append({"role": "user", "content": question})

    sql("INSERT INTO turns VALUES (?, ?, ?, NULL)", current_user.id, key, question)
    try:
        llm.call({"model": "chat", "messages": messages, "max_tokens": 1000, "stream": True}, key=key, wait=False)
    except sseproxy.Failed as failure:
        sql("DELETE FROM turns WHERE user = ? AND key = ?", current_user.id, key)
        error = "You have used up your budget. Please come back later." if failure.status == 429 else failure.message
        return render_template("page.html", turns=history(), error=error), failure.status
    return redirect(url_for("chat"), 303)


@llm.on_answer
def save(answer):
    text = answer.text if answer.reason == "stop" else f"{answer.text} [incomplete]"  # as at max_tokens
    sql("UPDATE turns SET answer = ? WHERE user = ? AND key = ?", text, answer.record.user, answer.key)


@app.after_request
def protect(response):
    response.headers.setdefault("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'")
    response.headers.setdefault("Cache-Control", "no-store")
    return response
