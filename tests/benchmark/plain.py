"""The least that a Python gateway does: choose the model, forward, copy lines. No gate, ledger, metrics or log."""

import json

import requests
from requests.adapters import HTTPAdapter
from werkzeug import Request, Response

THREADS = 544  # as many as `sseproxy serve` has


def create_app(upstream):
    session = requests.Session()
    session.mount(upstream, HTTPAdapter(pool_maxsize=THREADS))

    @Request.application
    def app(request):
        if request.method != "POST":
            return Response("ok")
        body = json.loads(request.get_data())
        if "model" in body:
            body["model"] = "m"
        reply = session.post(upstream + request.full_path, json=body, stream=True, timeout=60)
        content_type = reply.headers["content-type"]
        streams = content_type == "text/event-stream"
        content = (line + b"\n" for line in reply.iter_lines()) if streams else reply.content
        response = Response(content, reply.status_code, content_type=content_type)
        response.call_on_close(reply.close)
        return response

    return app
