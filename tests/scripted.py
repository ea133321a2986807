"""The real frontend on an engine that says what it is told to, since no small model calls tools."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace

import httpx

from finback.config import Options
from finback.engine.messages import Load, Logprob, Ready
from finback.server.http.serve import Server
from finback.server.service import Service
from tests.servers import SMOLLM

END = 2
CHUNK = 512  # prompt tokens scored in a step: this engine works on the server's own loop


class ScriptedEngine:
    def __init__(self, context):
        self.ready = Ready(context, context)
        self.load = Load()
        self.failure = None
        self.open = {}
        self.tokens = []
        self.group = 1  # tokens in a step; with 0, requests stay open
        self.submits = []  # of the latest request

    def submit(self, requests):
        self.submits = [submit for submit, _ in requests]
        for submit, output in requests:
            self.open[submit.id] = output
            asyncio.get_running_loop().call_soon(self._step, submit, [*self.tokens, END])

    def abort(self, ids):
        for each in ids:
            self.open.pop(each, None)

    def silence(self):
        return 0.0

    def _step(self, submit, script):
        """Deliver `group` tokens, and leave the route time to send them."""
        if not (output := self.open.get(submit.id)) or not self.group:
            return
        script = script[: submit.sampling.max_tokens]
        if submit.prompt_logprobs_from:
            start = submit.prompt_logprobs_from + len(output.prompt_logprobs)
            chunk = submit.prompt[start : start + CHUNK]
            output.prompt_logprobs += [_logprob(submit, token) for token in chunk]
            if start + CHUNK < len(submit.prompt):
                asyncio.get_running_loop().call_soon(self._step, submit, script)
                return
        for token in script[len(output.tokens) :][: self.group]:
            output.tokens.append(token)
            if submit.top_logprobs is not None:
                output.logprobs.append(_logprob(submit, token))
        if len(output.tokens) == len(script):
            output.finish = "stop" if script[-1:] == [END] else "length"
            del self.open[submit.id]
        if output.finish or output.interval:
            output.wake.set()
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, self._step, submit, script)


def _logprob(submit, token):
    top = tuple(range(100, 100 + submit.top_logprobs))
    return Logprob(-token / 100, top, tuple(-each / 1000 for each in top))


class Scripted(httpx.Client):
    def __init__(self, server, url):
        super().__init__(base_url=url, trust_env=False, timeout=60)
        self.server = server
        self.service = server.service
        self.engine = server.service.engine
        self.url = url

    def say(self, text, group=1):
        self.engine.tokens = self.service.tokenizer.encode(text, add_special=False).tokens
        self.engine.group = group

    def call(self, route, **body):
        reply = self.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def refusal(self, route, status=400, **body):
        reply = self.post(route, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]

    def events(self, route, **body):
        reply = self.post(route, json=body | {"stream": True})
        assert reply.status_code == 200, reply.text
        lines = reply.text.split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    @property
    def submit(self):
        return self.engine.submits[-1]

    @property
    def prompt(self):
        return self.service.tokenizer.decode(self.submit.prompt)


@contextmanager
def scripted(context=8192, model_path=SMOLLM, model_type=None, **flags):
    """With a `model_type`, the frontend takes the model for one of that family."""
    options = Options(str(model_path), **{"log_level_http": "error"} | flags)
    config = options.model_config()
    config = replace(config, model_type=model_type or config.model_type)
    server = Server(Service(options, config, ScriptedEngine(context)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with Scripted(server, f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                yield client
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
