"""Embeddings in translation. The text "N" has the vector [N, 0.5], and each text costs two tokens."""

import openai
import pytest
from google import genai

from tests.providers.clouds import whole
from tests.support import answers
from tests.support.client import send
from tests.support.provider import JSON, RESET, Reply, refusal

TITAN, COHERE, NOVA = "amazon.titan-embed-text-v2:0", "us.cohere.embed-v4:0", "amazon.nova-2-multimodal-embeddings-v1:0"


def vector(text):
    return [float(text.split()[0]), 0.5]


def values(request):
    [part] = request["content"]["parts"]
    return {"values": vector(part["text"])}


def embedded(call):
    match call.json:
        case {"requests": requests}:
            usage = {"promptTokenCount": 2 * len(requests)}
            return whole({"embeddings": list(map(values, requests)), "usageMetadata": usage})
        case {"content": _}:
            return whole({"embedding": values(call.json), "usageMetadata": {"promptTokenCount": 2}})
        case {"instances": instances}:
            found = [{"values": vector(each["content"]), "statistics": {"token_count": 2.0}} for each in instances]
            return whole({"predictions": [{"embeddings": each} for each in found]})
        case {"inputText": text}:
            return whole({"embedding": vector(text), "inputTextTokenCount": 2})
        case {"texts": texts}:
            return whole({"embeddings": {"float": list(map(vector, texts))}}, headers=counted(2 * len(texts)))
        case {"singleEmbeddingParams": {"text": {"value": text}}}:
            return whole({"embeddings": [{"embedding": vector(text)}]}, headers=counted(2))
        case {"input": texts}:
            data = [{"index": index, "embedding": vector(text)} for index, text in enumerate(texts)]
            return whole({"data": data[::-1], "usage": {"prompt_tokens": 2 * len(texts)}})


def counted(tokens):
    return {"x-amzn-bedrock-input-token-count": str(tokens)}


@pytest.fixture
def start(embed, cloud):
    cloud.replies = [embedded]
    providers = {name: cloud.table(name) for name in ("gemini", "vertex", "converse", "openai", "anthropic")}
    return lambda models=None, **server: embed(providers, models, **server)


def post(gateway, model="gemini/e", input=("0", "1"), **fields):
    return send(gateway.url + "/v1/embeddings", {"model": model, "input": input, **fields})


@pytest.mark.parametrize(
    "model, texts, calls, path_end, dimensions",
    [
        ("gemini/e", 201, 3, "/v1beta/models/e:batchEmbedContents", b'"outputDimensionality":2'),
        ("vertex/gemini-e", 101, 2, ":batchEmbedContents", b'"embedContentConfig":{"outputDimensionality":2}'),
        ("vertex/gemini-e", 1, 1, ":embedContent", b'"embedContentConfig":{"outputDimensionality":2}'),
        ("vertex/text-e", 251, 2, "/models/text-e:predict", b'"parameters":{"outputDimensionality":2}'),
        (f"converse/{TITAN}", 3, 3, "text-v2%3A0/invoke", b'"dimensions":2'),
        (f"converse/{COHERE}", 97, 2, "/invoke", b'"output_dimension":2'),
        (f"converse/{NOVA}", 2, 2, "/invoke", b'"embeddingDimension":2'),
    ],
)
def test_the_openai_sdk_gets_its_vectors_in_order(start, cloud, model, texts, calls, path_end, dimensions):
    gateway = start()
    with openai.OpenAI(base_url=gateway.url + "/v1", api_key="none") as client:  # which asks for base64
        answer = client.embeddings.create(model=model, input=list(map(str, range(texts))), dimensions=2)
    assert [(each.index, each.embedding) for each in answer.data] == [(n, [n, 0.5]) for n in range(texts)]
    assert answer.usage.prompt_tokens == gateway.record().tokens.input == 2 * texts
    assert len(cloud.calls) == calls and len(gateway.record().attempts) == 1
    assert all(call.path.endswith(path_end) and dimensions in call.body for call in cloud.calls)
    assert len({call.peer_port for call in cloud.calls}) == 1


def test_floats_are_the_default_and_unreported_tokens_stay_unknown(start, cloud):
    cloud.replies, gateway = [whole({"embeddings": [{"values": [0.1, 1]}]})], start()
    assert post(gateway, input="a", user="u").json["data"][0]["embedding"] == [0.1, 1]
    assert (gateway.record().tokens, gateway.record().dropped) == (None, ["user"])


def test_long_texts_make_smaller_batches(start, cloud):
    assert len(post(start(), "vertex/text-e", ["1 " + "é" * 9000] * 5).json["data"]) == 5
    assert [len(call.json["instances"]) for call in cloud.calls] == [2, 2, 1]


def test_the_purpose_is_passed_on(start, cloud):
    gateway = start()
    assert post(gateway, input_type="search_query").json["data"]
    assert post(gateway, f"converse/{COHERE}", task_type="RETRIEVAL_QUERY").json["data"]
    assert cloud.calls[0].json["requests"][0]["taskType"] == "RETRIEVAL_QUERY"
    assert cloud.calls[1].json["input_type"] == "search_query"


@pytest.mark.parametrize(
    ("model", "task", "dropped"),
    [
        (COHERE, "CLUSTERING", []),
        (COHERE, "SEMANTIC_SIMILARITY", ["task type"]),
        (NOVA, "RETRIEVAL_DOCUMENT", []),
        (NOVA, "SEMANTIC_SIMILARITY", ["task type"]),
        (TITAN, "CLUSTERING", ["task type"]),
    ],
)
def test_a_purpose_that_the_model_lacks_is_recorded_as_dropped(start, model, task, dropped):
    gateway = start()
    assert post(gateway, f"converse/{model}", task_type=task).json["data"]
    assert gateway.record().dropped == dropped


def test_googles_sdk_reaches_an_openai_provider(start, cloud):
    gateway, config = start({"e": ["openai/e"]}), {"output_dimensionality": 2, "task_type": "CLUSTERING"}
    with genai.Client(api_key="none", http_options={"base_url": gateway.url}) as client:
        answer = client.models.embed_content(model="e", contents=["0", "1", "2"], config=config)
    assert [each.values for each in answer.embeddings] == [[0, 0.5], [1, 0.5], [2, 0.5]]
    assert cloud.calls[0].json == {"model": "e", "input": ["0", "1", "2"], "dimensions": 2}
    assert (gateway.record().tokens.input, gateway.record().dropped) == (6, ["task type"])


def test_one_content_has_one_vector(start):
    body = {"content": {"parts": [{"text": "7"}, {"text": "more"}]}}
    assert send(start().url + "/v1beta/models/openai/e:embedContent", body).json["embedding"] == {"values": [7, 0.5]}


def test_a_wrong_reply_is_never_an_answer(start, cloud):
    gateway = start()
    wrong = [
        ([[1.0]], "1 embeddings for 2 texts"),
        ([[1.0], [1.0, 2.0]], "2 dimensions, where 1"),
        ([[], []], "empty"),
        ([[1.0], [float("nan")]], "not finite"),
        ([[1.0], ["1"]], "not in its format"),
        ([[1.0], [1e300]], "not in its format"),
    ]
    replies = [(whole({"embeddings": [{"values": each} for each in vectors]}), words) for vectors, words in wrong]
    replies += [(whole(b'{"embeddings": [{"val'), "cut short"), (whole(b"[]"), "not in its format")]
    replies += [(Reply(b"{", 0.05, RESET, content_type=JSON), "broke the connection")]
    for reply, words in replies:
        cloud.replies = [reply]
        response = post(gateway, encoding_format="base64")
        assert response.status == 502 and words in response.json["error"]["message"]


def test_a_provider_that_ignores_the_dimensions_fails(start):
    assert "2 dimensions, where 3" in post(start(), dimensions=3).json["error"]["message"]


def test_the_answer_is_bounded_as_a_rebuilt_one(start):
    assert post(start(max_event_bytes=50)).status == 200
    response = post(start(max_folded_bytes=60), f"converse/{TITAN}", ["1"] * 20)
    assert response.status == 502 and b"max_folded_bytes" in response.body


@pytest.mark.parametrize("failure", [refusal("gemini", 429), whole(answers.error_body("gemini", 429))])
def test_after_a_failed_batch_only_the_same_model_takes_over_and_starts_again(start, cloud, failure):
    gateway = start({"m": ["gemini/gemini-e", "gemini/other", "vertex/gemini-e"]})
    cloud.replies = [embedded, failure, embedded]
    data = post(gateway, "m", list(map(str, range(101)))).json["data"]
    assert [each["embedding"][0] for each in data] == list(range(101))
    assert [each.target for each in gateway.record().attempts] == ["gemini/gemini-e", "vertex/gemini-e"]


def test_a_cooling_model_is_not_replaced_by_another(start, cloud):
    gateway, cloud.replies = start({"m": ["openai/small", "openai/large"]}), [refusal("openai", 503)]
    assert [post(gateway, "m").status for _ in range(2)] == [503, 503]
    assert {call.json["model"] for call in cloud.calls} == {"small"}


def test_what_cannot_be_translated_is_refused_before_any_call(start, cloud):
    gateway = start()
    cases = [
        ({"input": [[1, 2]]}, "check_embedding_ctx_length"),
        ({"input": [1, 2]}, "check_embedding_ctx_length"),
        *(({"input": input}, "`input`") for input in ([], "", None, ["a", 1], {"a": 1})),
        ({"dimensions": 0}, "`dimensions`"),
        ({"encoding_format": "int8"}, "`encoding_format`"),
        ({"model": "anthropic/e"}, "No embeddings"),
        ({"model": "converse/unknown"}, "No embeddings"),
    ]
    responses = [(post(gateway, **fields), words) for fields, words in cases]
    text, url = {"content": {"parts": [{"text": "a"}]}}, gateway.url + "/v1beta/models/openai/e:batchEmbedContents"
    cases = [
        ([], "`requests`"),
        ([{"content": {"parts": [{"inlineData": {}}]}}], "`content`"),
        ([text, text | {"output_dimensionality": 2}], "`outputDimensionality`"),
    ]
    responses += [(send(url, {"requests": requests}), words) for requests, words in cases]
    for response, words in responses:
        assert response.status == 400 and words in response.json["error"]["message"]
    assert not cloud.calls
