"""The sources of a provider's own web search reach the client, where its format has them."""

import json

import pytest
from anthropic import Anthropic
from anthropic.types import Message
from google.genai.types import GenerateContentResponse
from openai import OpenAI
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support import answers
from tests.support.provider import Reply
from tests.translate.rig import CROSS, having, others, response, through
from tests.translate.searched import BEFORE, CITED, QUERY, SEARCHED, SPAN, UNUSED, USED
from tests.translate.transcripts import continued

BOTH = pytest.mark.parametrize("stream", [False, True], ids=["json", "stream"])
TYPES = {"anthropic": Message, "gemini": GenerateContentResponse, "openai": ChatCompletion, "responses": Response}


def searched(client, provider, stream):
    trip = through(client, provider, reply=SEARCHED[provider][stream], stream=stream)
    assert (trip.result.text, trip.result.calls, trip.result.stop, trip.dropped) == (BEFORE + CITED, [], "end", [])
    return trip.events if stream else trip.json


@BOTH
@pytest.mark.parametrize("provider", others("anthropic"))
def test_an_anthropic_client_gets_a_search_and_its_results(provider, stream):
    got = searched("anthropic", provider, stream)
    blocks = having(got, "content_block") if stream else got["content"]
    [use] = [block for block in blocks if block["type"] == "server_tool_use"]
    [results] = [block for block in blocks if block["type"] == "web_search_tool_result"]
    assert (results["tool_use_id"], having(results, "url")) == (use["id"], [USED, UNUSED])
    given = json.loads("".join(having(got, "partial_json"))) if stream else use["input"]
    assert given == {"query": "" if provider == "openai" else QUERY}
    assert having(got, "web_search_requests") == [1]


@BOTH
@pytest.mark.parametrize("provider", others("openai"))
def test_a_chat_client_gets_annotations(provider, stream):
    cited, other = having(searched("openai", provider, stream), "url_citation")
    assert cited == {"url": USED, "title": "Weather", **SPAN}
    assert (other["url"], other["start_index"], other["end_index"]) == (UNUSED, 0, 0)


@BOTH
@pytest.mark.parametrize("provider", others("responses"))
def test_a_responses_client_gets_a_search_call_and_annotations(provider, stream):
    got = searched("responses", provider, stream)
    output = (got[-1]["response"] if stream else got)["output"]
    assert having(having(output, "action"), "url") == [USED, UNUSED]
    [text] = [part for parts in having(output, "content") for part in parts if part["annotations"]]
    [annotation] = text["annotations"]
    assert (annotation["url"], text["text"][annotation["start_index"] : annotation["end_index"]]) == (USED, CITED)
    assert having(got, "annotation") == [annotation] * stream


@BOTH
@pytest.mark.parametrize("provider", others("gemini"))
def test_a_gemini_client_gets_grounding_with_places_in_bytes(provider, stream):
    [grounding] = having(searched("gemini", provider, stream), "groundingMetadata")
    assert having(grounding, "uri") == [USED, UNUSED]
    assert grounding["webSearchQueries"] == ([] if provider == "openai" else [QUERY])
    segment = {"startIndex": len(BEFORE.encode()), "endIndex": len((BEFORE + CITED).encode()), "text": CITED}
    assert grounding["groundingSupports"] == [{"segment": segment, "groundingChunkIndices": [0]}]


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_the_clients_sdk_validates_the_reply_and_can_send_it_back(client, provider):
    reply = searched(client, provider, stream=False)
    TYPES[client].model_validate(reply)
    if client == "openai":
        history = {"messages": [{"role": "user", "content": "Go."}, reply["choices"][0]["message"]]}
    else:
        history = continued(client, reply)
    assert CITED in json.dumps(through(client, provider, history).sent)


def test_a_cited_page_that_no_search_listed_is_still_a_source():
    search, said = SEARCHED["responses"][0]["output"]
    reply = response(search | {"action": {"type": "search", "query": QUERY}}, said)
    [result] = [each for each in through("anthropic", "responses", reply=reply).json["content"] if each.get("content")]
    assert [(page["url"], page["title"]) for page in result["content"]] == [(USED, "Weather")]


@pytest.mark.parametrize("upstream", ["gemini", "openai"])
def test_the_sdks_gather_a_streamed_search(single, provider, upstream):
    provider.script("m", Reply(*map(answers.frame, SEARCHED[upstream][True])))
    url = single(upstream).url
    with Anthropic(base_url=url, api_key="none") as client:
        asking = {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": "Go."}]}
        with client.messages.stream(**asking) as stream:
            assert [page.url for page in stream.get_final_message().content[-1].content] == [USED, UNUSED]
    with OpenAI(base_url=url, api_key="none") as client, client.responses.stream(model="m", input="Go.") as stream:
        assert stream.get_final_response().output[0].content[0].annotations[0].url == USED
