"""The requests have the shapes that the real agents send, with their instructions cut down to the first words."""

import json

import pytest

from tests.support import answers
from tests.support.client import send
from tests.support.environment import made_up_key
from tests.support.provider import Provider, answering
from tests.support.questions import FORMATS, route, tool_declarations
from tests.support.serve import Served

TASK = "Fix the login button on the settings page"
TITLE = "Fix the login button on the settings"
TITLE_SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
NAMING = "You are naming a coding session so that …"
SUBAGENT = "You are a file search specialist for Claude Code …"
TITLING = "You are a title generator. You output ONLY a thread title. …"


def said(*texts, role="user"):
    return [{"role": role, "content": text} for text in texts]


def claude(prompt, *system, **fields):
    blocks = [{"type": "text", "text": text} for text in system]
    return "anthropic", {"model": "m", "max_tokens": 32000, "system": blocks, "messages": said(prompt), **fields}


def claude_title(task=TASK, system=NAMING, schema=TITLE_SCHEMA, **fields):
    output = {"effort": "high", "format": schema and {"type": "json_schema", "schema": schema}}
    billing = "x-anthropic-billing-header: cc_version=2.1;"
    return claude(
        f"<session>\n{task}\n</session>\n\nWrite the title …", billing, system, output_config=output, **fields
    )


def codex_title(source="thread_title", items=(), **fields):
    prompt = f"Generate a concise, single-line task title …\n\nUser prompt:\n{TASK}"
    return "responses", {
        "model": "m",
        "input": [*items, *said("You are Codex …", role="developer"), *said("<environment_context>…", prompt)],
        "tools": [],
        "text": {"format": {"type": "json_schema", "name": "codex_output_schema", "schema": TITLE_SCHEMA}},
        "client_metadata": {"x-codex-turn-metadata": json.dumps({"thread_source": source, "cwd": "/thread_title"})},
        **fields,
    }


def gemini_title(before="", after="", more=(), **fields):
    turns = f"User: <session_context>\n…</session_context>\n\nUser: {TASK}\n\nAssistant: Done."
    prompt = f"Summarize the user's primary intent …\n\nConversation:\n{turns}\n\nSummary (max 80 chars):"
    parts = [{"text": text} for text in (before + prompt + after, *more)]
    return "gemini", {"contents": [{"role": "user", "parts": parts}], **fields}


def opencode_title(system=TITLING, first="Generate a title for this conversation:\n"):
    return "openai", {"model": "m", "messages": [*said(system, role="system"), *said(first, f'"{TASK}"')]}


AS_JSON = json.dumps({"title": TITLE}, separators=(",", ":"))
DECLARED = {"type": "additional_tools", "role": "developer", "tools": tool_declarations("responses")}
KNOWN = {
    "Claude Code's quota check": (claude("quota", max_tokens=1), "OK"),
    "Claude Code's warm-up": (claude("Warmup", SUBAGENT, tools=[]), "OK"),
    "Claude Code's title": (claude_title(tools=[]), AS_JSON),
    "Codex's title": (codex_title(), AS_JSON),
    "Codex's title for a model that it knows": (codex_title(items=[DECLARED]), AS_JSON),
    "Gemini CLI's title": (gemini_title(), TITLE),
    "opencode's title": (opencode_title(), TITLE),
}
NEAR_MISSES = {
    "quota, with room for an answer": claude("quota"),
    "more than quota": claude("quota left?", max_tokens=1),
    "the check that a model exists": claude("Hi", "You are Claude Code", max_tokens=1),
    "Warmup, typed by the user": claude("Warmup", "You are Claude Code"),
    "Warmup, as a subagent's task": claude("Warmup", SUBAGENT, tools=tool_declarations("anthropic")),
    "Warmup, with a hosted tool": claude("Warmup", SUBAGENT, tools=[{"type": "web_search_20250305"}]),
    "another task for a subagent": claude("Warmup the cache", SUBAGENT),
    "a program's own title request": claude_title(system="Give this session a title."),
    "the naming instructions, pasted": claude_title(task=NAMING, system="You are Claude Code"),
    "the naming instructions, quoted": claude_title(system=f"Improve this prompt: {NAMING}"),
    "naming, with more fields": claude_title(schema=TITLE_SCHEMA | {"required": ["title", "branch"]}),
    "naming, with no schema": claude_title(schema=None),
    "naming, with nothing to name": claude_title(task=" "),
    "naming, in a conversation": claude_title(
        messages=[*said("Hello"), *said("Hello.", role="assistant"), *said(f"<session>{TASK}</session>")]
    ),
    "Codex's title prompt, typed by the user": codex_title(source="user"),
    "Codex's title prompt, with odd metadata": codex_title(client_metadata={"x-codex-turn-metadata": "["}),
    "Gemini CLI's title prompt, typed by the user": gemini_title(systemInstruction={"parts": [{"text": "You are"}]}),
    "Gemini CLI's title prompt, after a question": gemini_title(before="Is this a good prompt? "),
    "Gemini CLI's title prompt, before a question": gemini_title(after=" Is this a good prompt?"),
    "Gemini CLI's title prompt, beside a question": gemini_title(more=["Is this a good prompt?"]),
    "opencode's title prompt, typed by the user": opencode_title(system="You are opencode"),
    "opencode's instructions, with another prompt": opencode_title(first="Translate this:"),
    "what only the provider's format can express": claude("quota", max_tokens=1, container="c"),
}


@pytest.fixture(scope="module")
def gateway():
    with Provider() as provider:
        formats = ("openai", "responses", "anthropic", "gemini")
        tables = {"server": {"local_replies": True}, "providers": {name: provider.table(name) for name in formats}}
        with Served(tables) as gateway:
            yield gateway


def post(gateway, request, stream=False, **options):
    format, body = request
    model = f"{format}/m"
    if format != "gemini":
        body = body | {"model": model} | ({"stream": True} if stream else {})
    return send(gateway.url + route(format, model, stream=stream), body, format=format, **options)


@pytest.mark.parametrize(("stream", "content_type"), [(False, "application/json"), (True, "text/event-stream")])
@pytest.mark.parametrize("name", KNOWN)
def test_a_known_request_is_answered_locally_in_the_mode_that_it_asks_for(gateway, name, stream, content_type):
    request, text = KNOWN[name]
    response = post(gateway, request, stream)
    assert response.headers["content-type"].startswith(content_type)
    result = response.read()
    assert (result.text, result.stop) == (text, "end")
    line = gateway.wait_for_log(response.headers["x-sseproxy-request-id"])
    assert {"ending=clean", "target=local", "attempts=0"} <= set(line.split())


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_goes_to_the_provider(gateway, name):
    assert post(gateway, NEAR_MISSES[name]).read().text == answers.TEXT.text


@pytest.mark.parametrize(
    ("task", "title"),
    [("Fix it\nTraceback: …", "Fix it"), ('Say "hi" \\ bye', 'Say "hi" \\ bye'), ("修" * 100, "修" * 36)],
)
def test_a_title_is_the_start_of_the_first_line(gateway, task, title):
    assert json.loads(post(gateway, claude_title(task)).read().text) == {"title": title}


def test_counting_a_known_request_is_left_to_the_provider(provider, serve):
    gateway = serve({"server": {"local_replies": True}, "providers": {"p": provider.table("anthropic")}})
    send(gateway.url + "/v1/messages/count_tokens", claude("Warmup", SUBAGENT)[1]).close()
    assert provider.wait_for_call().path == "/v1/messages/count_tokens"


def test_local_replies_are_off_by_default(provider, serve):
    gateway = serve({"providers": {"p": provider.table("anthropic")}})
    text = '{"title": "From the provider"}'  # some of the requests demand JSON
    for format in FORMATS:
        provider.script(f"{format}/m", answering(answers.Answer((text,))))
    for request, _ in KNOWN.values():
        assert post(gateway, request).read().text == text


def test_a_local_reply_needs_a_key_like_any_other(provider, serve):
    tables = {"server": {"local_replies": True}, "providers": {"p": provider.table("anthropic")}}
    gateway = serve(tables | {"keys": {"team": {"key_env": "KEY"}}})
    assert post(gateway, claude_title()).read().error
    assert post(gateway, claude_title(), headers={"x-api-key": made_up_key("KEY")}).read().text == AS_JSON
