"""What the tests share. Nothing here imports sseproxy, so a fault in the gateway cannot hide in its judge.

    questions    routes, key headers and request bodies, per format
    answers      sample answers as stream frames or JSON, per format
    provider     a scripted provider on real sockets
    serve        `sseproxy serve` as a subprocess
    client       a small HTTP client that asks a question
    reader       a strict reader of what a client received
    environment  a clean environment, made-up keys and waiting

A whole test, with the `provider` and `serve` fixtures of `conftest.py`:

    def test_a_cut_stream_ends_in_an_error(provider, serve):
        provider.script("m", Reply(*answers.stream("openai").cut, RESET))
        gateway = serve({"providers": {"p": provider.table("openai")}})
        assert ask(gateway.url, "anthropic", "m", stream=True).read().error
"""
