"""Replies in which the provider searched the web itself, as a body and as a stream for each format."""

from tests.translate.rig import candidate, chunk, completion, message, response

QUERY = "weather in Tromsø"
BEFORE, CITED = "Tromsø: ", "It snows."
USED, UNUSED = "https://weather.invalid/a", "https://news.invalid/b"
SPAN = {"start_index": len(BEFORE), "end_index": len(BEFORE + CITED)}


def _anthropic():
    use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    pages = [{"type": "web_search_result", "url": url, "title": "Weather"} for url in (USED, UNUSED)]
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": pages}
    citation = {"type": "web_search_result_location", "url": USED, "title": "Weather", "cited_text": "Snow"}
    texts = [{"type": "text", "text": BEFORE}, {"type": "text", "text": CITED, "citations": [citation]}]
    blocks = [
        (use, {"type": "input_json_delta", "partial_json": f'{{"query": "{QUERY}"}}'}),
        (found,),
        (texts[0],),
        (
            {"type": "text", "text": ""},
            {"type": "citations_delta", "citation": citation},
            {"type": "text_delta", "text": CITED},
        ),
    ]
    events = [{"type": "message_start", "message": message(stop_reason=None)}]
    for index, (block, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}]
    return message(use | {"input": {"query": QUERY}}, found, *texts), events


def _responses():
    action = {"type": "search", "query": QUERY, "sources": [{"type": "url", "url": url} for url in (USED, UNUSED)]}
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": action}
    citation = {"type": "url_citation", "url": USED, "title": "Weather", **SPAN}
    text = {"type": "output_text", "text": BEFORE + CITED, "annotations": [citation]}
    said = {"type": "message", "id": "msg", "role": "assistant", "phase": "final_answer", "content": [text]}
    return response(search, said), [
        {"type": "response.output_item.done", "output_index": 0, "item": search},
        {"type": "response.output_item.added", "output_index": 1, "item": said | {"content": []}},
        {"type": "response.output_text.delta", "output_index": 1, "delta": BEFORE + CITED},
        {"type": "response.output_item.done", "output_index": 1, "item": said},
        {"type": "response.completed", "response": response(search, said)},
    ]


def _gemini():
    grounding = {
        "webSearchQueries": [QUERY],
        "groundingChunks": [{"web": {"uri": url, "title": "Weather"}} for url in (USED, UNUSED)],
        "groundingSupports": [{"segment": {"text": CITED}, "groundingChunkIndices": [0]}],
    }
    body, last = candidate({"text": BEFORE + CITED}), candidate({"text": CITED}, {"thoughtSignature": "c2ln"})
    for each in (body, last):
        each["candidates"][0]["groundingMetadata"] = grounding
    return body, [candidate({"text": BEFORE}, reason=None), last]


def _chat():
    annotations = [{"type": "url_citation", "url_citation": {"url": USED, "title": "Weather", **SPAN}}]
    pages = {"citations": [USED, UNUSED]}
    events = [chunk(content=BEFORE), chunk(content=CITED), chunk("stop", annotations=annotations)]
    return completion(content=BEFORE + CITED, annotations=annotations) | pages, [event | pages for event in events]


SEARCHED = {"anthropic": _anthropic(), "responses": _responses(), "gemini": _gemini(), "openai": _chat()}
