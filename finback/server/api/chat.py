"""OpenAI's chat completions, translated onto jobs and back."""

from finback.engine.messages import Logprob
from finback.server.api.conversation import Conversation, Growth
from finback.server.api.openai import OpenAITranslation
from finback.server.generation import Delta
from finback.server.schemas import ChatRequest, Json
from finback.server.service import Service


class Chat(OpenAITranslation):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: bytearray) -> None:
        request = ChatRequest.model_validate_json(body)
        super().__init__(service, request)
        self._conversation, self._logprobs = Conversation(service, request), request.logprobs
        self.jobs = self._conversation.jobs

    def content(self, delta: Delta, first: bool) -> Json:
        choice, logprobs = delta.choice, None
        message = self._message(choice.index, self._conversation.read(delta)) or {"content": ""}
        if first:
            no_text = None if "tool_calls" in message else ""
            message = {"role": "assistant", "content": no_text} | message
        if self._logprobs:
            tokens, found = choice.output.tokens, choice.output.logprobs
            logprobs = {"content": [self._entry(tokens[i], found[i]) for i in delta.tokens]}
        content = {"delta" if self.streamed else "message": message, "logprobs": logprobs}
        if choice.finish == "stop" and self._conversation.calls(choice.index):
            return content | {"finish_reason": "tool_calls"}
        return content

    def _message(self, choice: int, growths: list[Growth]) -> Json:
        message: Json = {}
        for block, text, opens in growths:
            if block.kind != "call":
                key = "content" if block.kind == "text" else "reasoning_content"
                message[key] = message.get(key, "") + text
                continue
            calls = message.setdefault("tool_calls", [])
            if opens or not calls:
                index = self._conversation.calls(choice).index(block)
                calls.append({"index": index, "function": {"arguments": ""}})
            if opens:
                calls[-1] |= {"id": f"call_{block.id}", "type": "function"}
                calls[-1]["function"]["name"] = block.name
            calls[-1]["function"]["arguments"] += text
        return message

    def _entry(self, token: int, logprob: Logprob) -> Json:
        def describe(token: int, value: float) -> Json:
            data = list(self.tokenizer.pieces[token])
            return {"token": self.tokenizer.show(token), "logprob": value, "bytes": data}

        top = list(map(describe, logprob.top_tokens, logprob.top_values))
        return describe(token, logprob.value) | {"top_logprobs": top}
