"""The official SDKs as clients, over real sockets and through gunicorn, against a provider of each format."""

import json
from collections.abc import Callable
from typing import NamedTuple

import anthropic
import openai
import pytest
from google import genai
from google.genai import errors, types

from tests.support import answers
from tests.support.answers import DONE, Call, Usage
from tests.support.environment import PATIENCE, made_up_key
from tests.support.provider import DROP, JSON, RESET, Provider, Reply, answering, refusal
from tests.support.questions import FORMATS, PROMPT, tool_declarations
from tests.support.reader import Result, assert_same
from tests.support.serve import Served

KEY = made_up_key("CLIENT_KEY")
MESSAGES = [{"role": "user", "content": PROMPT}]


class Sdk(NamedTuple):
    """Each function takes a model name."""

    create: Callable  # one JSON answer, as a Result
    accumulate: Callable  # a stream through the SDK's own accumulator, as a Result
    pieces: Callable  # the plain loop over a stream, which checks the least; yields text
    error: type[Exception]


def chat_sdk(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE).chat.completions
    question = {"messages": MESSAGES, "tools": tool_declarations("openai")}

    def result(completion):
        [choice], usage = completion.choices, completion.usage
        calls = choice.message.tool_calls or []
        return Result(
            text=choice.message.content,
            calls=[Call(each.id, each.function.name, json.loads(each.function.arguments)) for each in calls],
            stop={"stop": "end", "tool_calls": "calls"}[choice.finish_reason],
            usage=Usage(usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens),
        )

    def accumulate(model):
        with client.stream(model=model, stream_options={"include_usage": True}, **question) as stream:
            return result(stream.get_final_completion())

    def pieces(model):
        for chunk in client.create(model=model, stream=True, **question):
            yield chunk.choices[0].delta.content or ""

    return Sdk(lambda model: result(client.create(model=model, **question)), accumulate, pieces, openai.APIError)


def responses_sdk(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE).responses
    question = {"input": PROMPT, "tools": tool_declarations("responses")}

    def result(response):
        assert response.status == "completed"
        calls, usage = [item for item in response.output if item.type == "function_call"], response.usage
        return Result(
            text=response.output_text,
            calls=[Call(each.call_id, each.name, json.loads(each.arguments)) for each in calls],
            stop="calls" if calls else "end",
            usage=Usage(usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens),
        )

    def accumulate(model):
        with client.stream(model=model, **question) as stream:
            return result(stream.get_final_response())

    def pieces(model):
        events = client.create(model=model, stream=True, **question)
        return (event.delta for event in events if event.type == "response.output_text.delta")

    return Sdk(lambda model: result(client.create(model=model, **question)), accumulate, pieces, openai.APIError)


def anthropic_sdk(url):
    client = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=PATIENCE).messages
    question = {"messages": MESSAGES, "max_tokens": 256, "tools": tool_declarations("anthropic")}

    def result(message):
        usage, cached = message.usage, message.usage.cache_read_input_tokens or 0
        return Result(
            text="".join(block.text for block in message.content if block.type == "text"),
            calls=[Call(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"],
            stop={"end_turn": "end", "tool_use": "calls"}[message.stop_reason],
            usage=Usage(usage.input_tokens + cached, usage.output_tokens, cached),
        )

    def accumulate(model):
        with client.stream(model=model, **question) as stream:
            return result(stream.get_final_message())

    def pieces(model):
        events = client.create(model=model, stream=True, **question)
        return (getattr(event.delta, "text", "") for event in events if event.type == "content_block_delta")

    return Sdk(lambda model: result(client.create(model=model, **question)), accumulate, pieces, anthropic.APIError)


def google_sdk(url, vertex=False):
    options = types.HttpOptions(base_url=url, timeout=PATIENCE * 1000)
    client = genai.Client(vertexai=vertex, api_key=KEY, http_options=options)
    config = {"tools": tool_declarations("gemini")}

    def result(contents, last):
        assert last.candidates[0].finish_reason == "STOP"
        parts, usage = [part for content in contents for part in content.parts or []], last.usage_metadata
        calls = [part.function_call for part in parts if part.function_call]
        return Result(
            text="".join(part.text or "" for part in parts),
            calls=[Call(each.id, each.name, each.args) for each in calls],
            stop="calls" if calls else "end",
            usage=Usage(usage.prompt_token_count, usage.candidates_token_count, usage.cached_content_token_count or 0),
        )

    def create(model):
        response = client.models.generate_content(model=model, contents=PROMPT, config=config)
        return result([response.candidates[0].content], response)

    def accumulate(model):
        chat = client.chats.create(model=model, config=config)
        *_, last = chat.send_message_stream(PROMPT)
        # The curated history leaves out a turn that the SDK finds invalid.
        return result(chat.get_history(curated=True)[1:], last)

    def pieces(model):
        for chunk in client.models.generate_content_stream(model=model, contents=PROMPT, config=config):
            yield from (part.text or "" for part in chunk.parts or [])

    return Sdk(create, accumulate, pieces, errors.APIError)


SDKS = {
    "openai": chat_sdk,
    "responses": responses_sdk,
    "anthropic": anthropic_sdk,
    "gemini": google_sdk,
    "vertex": lambda url: google_sdk(url, vertex=True),
}

pytestmark = pytest.mark.parametrize("format", FORMATS, ids="from {}".format)


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def gateway(provider):
    tables = {
        "providers": {format: provider.table(format) for format in FORMATS},
        "models": {f"from-{format}": [f"{format}/m"] for format in FORMATS},
        "keys": {"client": {"key_env": "CLIENT_KEY"}},
    }
    with Served(tables) as gateway:
        yield gateway


@pytest.fixture(scope="module", params=SDKS)
def sdk(request, gateway):
    return SDKS[request.param](gateway.url)


@pytest.mark.parametrize("answer", [answers.TEXT, answers.CALLS], ids=["text", "parallel calls"])
def test_whole_answers(provider, sdk, format, answer):
    provider.script("m", answering(answer))
    for result in (sdk.create(f"from-{format}"), sdk.accumulate(f"from-{format}")):
        assert_same(result, answer)
        ids = [call.id for call in result.calls if call.id is not None]
        assert len(ids) == len(set(ids))


def test_repaired_answers(provider, sdk, format):
    frames = answers.stream(format)
    for reply in (
        Reply(*frames.unterminated, DROP),
        Reply(*frames.whole, DONE),
        Reply(answers.body(format) + DONE, content_type=JSON),
    ):
        provider.script("m", reply)
        assert_same(sdk.create(f"from-{format}"), answers.TEXT)
        assert_same(sdk.accumulate(f"from-{format}"), answers.TEXT)


def test_a_cut_stream_gives_its_text_and_then_raises(provider, sdk, format):
    for ending in ([], [DROP], [RESET], [answers.error_frame(format)]):
        provider.script("m", Reply(*answers.stream(format).cut, *ending))
        text = ""
        with pytest.raises(sdk.error, match=r"The provider|Something broke"):
            for piece in sdk.pieces(f"from-{format}"):
                text += piece
        assert text == answers.TEXT.text


def test_a_cut_answer_is_never_a_final_message(provider, sdk, format):
    cut_call = Reply(*answers.stream(format, answers.CALLS).cut[:-1])
    for reply in (cut_call, Reply(answers.body(format)[:-20], content_type=JSON)):
        provider.script("m", reply)
        for call in (sdk.create, sdk.accumulate):
            with pytest.raises(sdk.error, match="The provider"):
                call(f"from-{format}")


def test_a_refusal_keeps_its_status_and_message(provider, sdk, format):
    provider.script("m", refusal(format, 400, "That will not do"))
    with pytest.raises(sdk.error, match="That will not do") as caught:
        sdk.accumulate(f"from-{format}")
    assert (getattr(caught.value, "status_code", None) or caught.value.code) == 400
