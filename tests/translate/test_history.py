"""A history gets the shape that the provider demands, with its text and media."""

import json

import pytest

from tests.translate.rig import CROSS, having, others, through, values
from tests.translate.transcripts import PDF, PNG, Called, File, Returned, Said, System, User, heard, spell

GO, A, B = User("Go."), Called("a", "weather", {"city": "Oslo"}), Called("b", "clock", {})


def arrives(client, provider, items, **options):
    return heard(provider, through(client, provider, spell(client, items), **options).sent)


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_a_result_without_its_call_becomes_user_text(client, provider):
    items = arrives(client, provider, [GO, Said("Yes?"), Returned("gone", "21 degrees")])
    assert all(isinstance(item, User) for item in items[2:])
    assert items[-1].text.endswith("21 degrees")


@pytest.mark.parametrize("provider", others("responses"))
def test_an_output_without_a_call_id_is_given_none(provider):
    fields = spell("responses", [GO, A, Returned(None, "21 degrees")])
    _, _, placeholder, *rest = heard(provider, through("responses", provider, fields).sent)
    assert "21" not in placeholder.text
    assert isinstance(rest[-1], User) and rest[-1].text.endswith("21 degrees")


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_every_call_is_answered_before_the_users_text(client, provider):
    placeholder = Returned("b", "No result was given for this call.")
    expected = [GO, A, B, Returned("a", "cold"), placeholder, User("And?")]
    assert arrives(client, provider, [GO, A, B, User("And?"), Returned("a", "cold")]) == expected


def test_a_history_that_ends_on_a_call_gets_its_placeholder():
    assert isinstance(arrives("openai", "anthropic", [GO, A])[-1], Returned)


@pytest.mark.parametrize("text", ["", " \n"])
def test_anthropic_gets_no_empty_text_beside_a_call(text):
    sent = through("openai", "anthropic", spell("openai", [GO, Said(text), A, Returned("a", "")])).sent
    assert having(sent["messages"][1:], "type") == ["tool_use", "tool_result"]


@pytest.mark.parametrize("provider", others("gemini"))
def test_white_space_that_was_streamed_on_its_own_survives(provider):
    fields = spell("gemini", [GO])
    fields["contents"] += [{"role": "model", "parts": [{"text": text}]} for text in ("One", "\n\n", "Two", "")]
    fields["contents"].append({"parts": [{"text": "More."}]})
    items = heard(provider, through("gemini", provider, fields).sent)
    assert "".join(item.text for item in items if isinstance(item, Said)) == "One\n\nTwo"


def test_gemini_gets_all_results_in_one_turn_in_the_order_of_the_calls():
    sent = through("openai", "gemini", spell("openai", [GO, A, B, Returned("b", "noon"), Returned("a", "cold")])).sent
    assert having(sent["contents"], "role") == ["user", "model", "user"]
    assert sent["contents"][2]["parts"] == [
        {"functionResponse": {"id": "a", "name": "weather", "response": {"output": "cold"}}},
        {"functionResponse": {"id": "b", "name": "clock", "response": {"output": "noon"}}},
    ]


def test_geminis_responses_find_their_calls_by_name_and_order():
    calls = [{"function_call": {"name": name, "args": {"my_n": n}}} for n, name in enumerate("aba")]
    results = [
        {"function_response": {"name": name, "response": {"my_n": n}}} for n, name in ((1, "b"), (0, "a"), (2, "a"))
    ]
    contents = [{"parts": {"text": "Go."}}, {"role": "model", "parts": calls}, {"role": "function", "parts": results}]
    items = heard("openai", through("gemini", "openai", {"contents": contents}).sent)
    assert {call.id: call.arguments for call in items[1:4]} == {each.id: json.loads(each.text) for each in items[4:]}
    assert [call.arguments for call in items[1:4]] == [{"my_n": n} for n in range(3)]


def test_a_gemini_response_without_an_id_takes_the_first_call_that_is_left():
    calls = [{"functionCall": {"name": "f", "id": each}} for each in "abc"]
    answers = [({"id": "c"}, "third"), ({"id": "a"}, "first"), ({}, "second"), ({"id": "a"}, "spare")]
    results = [{"functionResponse": {"name": "f", "response": {"output": text}, **given}} for given, text in answers]
    contents = [{"parts": {"text": "Go."}}, {"role": "model", "parts": calls}, {"parts": results}]
    items = heard("openai", through("gemini", "openai", {"contents": contents}).sent)
    returned = {each.id: each.text for each in items if isinstance(each, Returned)}
    assert returned == {"a": "first", "b": "second", "c": "third"} and "spare" in items[-1].text


@pytest.mark.parametrize("provider", others("anthropic"))
def test_a_failed_tool_still_reads_as_failed(provider):
    fields = spell("anthropic", [GO, A, Returned("a", "No such city", (PNG,))])
    fields["messages"][2]["content"][0]["is_error"] = True
    assert "error" in json.dumps(through("anthropic", provider, fields).sent).lower()


def test_a_chat_server_gets_one_leading_system_message():
    fields = spell("responses", [GO]) | {"instructions": "Be brief."}
    fields["input"] += [{"role": "developer", "content": "Use French."}, {"role": "user", "content": "Now."}]
    assert through("responses", "openai", fields).sent["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go.\n\nUse French.\n\nNow."},
    ]


def test_claude_codes_system_turns_stay_and_its_billing_line_goes():
    fields = spell("anthropic", [System("x-anthropic-billing-header: cch=1"), System("Be brief."), GO])
    fields["messages"].append({"role": "system", "content": "Use French."})
    trip = through("anthropic", "openai", fields)
    assert heard("openai", trip.sent) == [System("Be brief."), User("Go.\n\nUse French.")]
    assert trip.dropped == ["x-anthropic-billing-header"]


def test_an_image_among_the_instructions_moves_to_the_users_turn():
    instruction = {"parts": [{"text": "Like this."}, {"inlineData": {"mimeType": PNG.mime, "data": PNG.data}}]}
    sent = through("gemini", "anthropic", spell("gemini", [GO]) | {"systemInstruction": instruction}).sent
    assert heard("anthropic", sent) == [User("Like this."), PNG, GO]


def test_a_request_with_no_content_is_refused():
    trip = through("openai", "anthropic", spell("openai", [User(" ")]))
    assert (trip.status, trip.calls) == (400, [])


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_images_and_pdfs_arrive_as_such(client, provider):
    assert arrives(client, provider, [GO, PNG, PDF]) == [GO, PNG, PDF]


@pytest.mark.parametrize("provider", others("openai"))
def test_an_image_url_stays_a_url(provider):
    url = "https://images.invalid/cat.png?size=2"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    sent = through("openai", provider, {"messages": messages}).sent
    assert having(sent, {"responses": "image_url", "anthropic": "url", "gemini": "fileUri"}[provider]) == [url]


def test_image_detail_carries_over_or_is_listed():
    fields = spell("openai", [PNG])
    fields["messages"][0]["content"][0]["image_url"]["detail"] = "low"
    assert having(through("openai", "responses", fields).sent, "detail") == ["low"]
    assert through("openai", "anthropic", fields).dropped == ["image detail"]


def test_url_safe_base64_becomes_standard():
    assert arrives("gemini", "anthropic", [File("image/png", "ab-_cQ")]) == [File("image/png", "ab+/cQ==")]


def test_a_text_file_becomes_text():
    assert arrives("gemini", "openai", [File("text/plain", "WsO8cmljaA==")]) == [User("Zürich")]


def test_audio_reaches_a_format_that_takes_it_and_is_refused_by_the_others():
    audio = {"type": "input_audio", "input_audio": {"format": "wav", "data": "UklGRg=="}}
    fields = {"messages": [{"role": "user", "content": [audio]}]}
    assert heard("gemini", through("openai", "gemini", fields).sent) == [File("audio/wav", "UklGRg==")]
    assert audio in values(through("gemini", "openai", spell("gemini", [File("audio/wav", "UklGRg==")])).sent)
    for provider in ("responses", "anthropic"):
        through("openai", provider, fields).assert_refused("messages[0].content[0]")


@pytest.mark.parametrize("file", [PNG, PDF], ids=["image", "pdf"])
@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_a_file_in_a_result_goes_where_the_provider_takes_it(client, provider, file):
    items = [GO, A, B, Returned("a", "Here.", (file,)), Returned("b", "noon")]
    moved = [GO, A, B, Returned("a", "Here."), Returned("b", "noon"), file]
    assert arrives(client, provider, items) == (moved if provider == "openai" else items)


def test_an_older_gemini_gets_a_results_image_beside_the_response():
    items = arrives("anthropic", "gemini", [GO, A, Returned("a", "Here.", (PNG,))], model="gemini-2.5-pro")
    assert items[2:] == [Returned("a", "Here."), PNG]


LARGE = File("image/png", "QUJD" * 700_000)
PACKED = {
    "responses": json.dumps([{"type": "input_text", "text": "Here."}, {"type": "input_image", "image_url": LARGE.url}]),
    "anthropic": json.dumps(
        [{"type": "image", "source": {"type": "base64", "media_type": LARGE.mime, "data": LARGE.data}}]
    ),
    "mcp": json.dumps([{"type": "image", "mimeType": LARGE.mime, "data": LARGE.data}]),
    "data URL": LARGE.url,
}


@pytest.mark.parametrize("packing", PACKED)
@pytest.mark.parametrize("provider", others("responses"))
def test_an_image_packed_into_a_results_text_is_not_sent_as_text(provider, packing):
    items = arrives("responses", provider, [GO, A, Returned("a", PACKED[packing])])
    assert len(items[2].text) < 100
    assert [*items[2].files, *items[3:]] == [LARGE]


def test_a_result_that_only_looks_packed_stays_as_it_is():
    items = [GO, A, Returned("a", '[{"type": "encoding", "name": "base64"}]')]
    assert arrives("responses", "anthropic", items) == items


@pytest.mark.parametrize("provider", others("gemini"))
def test_a_file_that_no_result_can_hold_leaves_a_visible_note(provider):
    result = arrives("gemini", provider, [GO, A, Returned("a", "Here.", (File("video/mp4", "AAAAGGZ0"),))])[-1]
    assert "video/mp4" in result.text and "AAAAGGZ0" not in result.text and not result.files
