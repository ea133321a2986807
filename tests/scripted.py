"""The real frontend on an engine that says what it is told to, since no small model calls tools."""

import asyncio
import socket
import threading
from contextlib import contextmanager

from finback.config import Options
from finback.engine.messages import Load, Logprob, Ready
from finback.server.http.serve import Server
from finback.server.service import Service
from tests.servers import SMOLLM

END = 2


class ScriptedEngine:
    def __init__(self):
        self.ready, self.load, self.failure, self.open = Ready(8192, 8192), Load(), None, {}
        self.tokens, self.group, self.prompt = [], 1, None

    def submit(self, requests):
        for submit, output in requests:
            self.open[submit.id], self.prompt = output, submit.prompt
            asyncio.get_running_loop().call_soon(self._step, submit)

    def abort(self, ids):
        for each in ids:
            self.open.pop(each, None)

    def _step(self, submit):
        """Deliver `group` tokens, and leave the route time to send them."""
        if not (output := self.open.get(submit.id)):
            return
        script = [*self.tokens, END][: submit.sampling.max_tokens]
        for token in script[len(output.tokens) :][: self.group]:
            output.tokens.append(token)
            if submit.top_logprobs is not None:
                output.logprobs.append(Logprob(-token / 100, [], []))
        if len(output.tokens) == len(script):
            output.finish = "stop" if script[-1:] == [END] else "length"
            del self.open[submit.id]
        output.wake.set()
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, self._step, submit)


class Scripted:
    def __init__(self, service, url):
        self.service, self.engine, self.url = service, service.engine, url

    def say(self, text, group=1):
        self.engine.tokens = self.service.tokenizer.encode(text).tokens
        self.engine.group = group

    @property
    def prompt(self):
        return b"".join(self.service.tokenizer.pieces[t] for t in self.engine.prompt).decode()


@contextmanager
def scripted(**flags):
    options = Options(SMOLLM, log_level_http="error", **flags)
    server = Server(Service(options, options.shape(), ScriptedEngine()))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Scripted(server.service, f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()
