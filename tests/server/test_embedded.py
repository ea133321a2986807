"""finback.Engine."""

import asyncio
import os
import time

import pytest

import finback
from tests.servers import SMOLLM, children_of

DAYS, GREEDY = "Monday, Tuesday, Wednesday,", {"temperature": 0, "max_new_tokens": 3}
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def test_blocking_streamed_and_async_calls_agree_and_leave_no_process():
    before = children_of(os.getpid())
    with finback.Engine(SMOLLM, dtype="float32", max_total_tokens=8192) as engine:
        text = engine.generate(DAYS, GREEDY)["text"]
        assert text == " Thursday, Friday"
        assert engine.generate([[504, 3575], DAYS], GREEDY)[1]["text"] == text
        assert list(engine.generate(DAYS, GREEDY, stream=True))[-1]["text"] == text
        (reply,) = engine.chat([FRANCE], temperature=0)
        answer = reply["choices"][0]["message"]["content"]
        assert "Paris" in answer

        async def ask():
            chunks = await engine.async_chat(FRANCE, temperature=0, stream=True)
            said = "".join([chunk["choices"][0]["delta"]["content"] async for chunk in chunks])
            return said, (await engine.async_generate(DAYS, GREEDY))["text"]

        assert asyncio.run(ask()) == (answer, text)
        with pytest.raises(ValueError, match="top_p"):
            engine.generate(DAYS, {"top_p": 2})
        ids = [[504, 3575], [504]]
        params = [GREEDY, GREEDY | {"max_new_tokens": 1}]
        rows = engine.generate(input_ids=ids, sampling_params=params, rid=["a", "b"])
        assert [(row["meta_info"]["id"], len(row["output_ids"])) for row in rows] == [
            ("a", 3),
            ("b", 1),
        ]
        with pytest.raises(ValueError, match=r"row 1: sampling_params\.top_p"):
            engine.generate([DAYS, DAYS], [GREEDY, {"top_p": 2}])
        long = {"max_new_tokens": 8000, "ignore_eos": True}
        with pytest.raises(ValueError, match="row 1: regex"):
            engine.generate([DAYS, DAYS], [long, {"regex": "("}])
        assert not engine._service.engine.open
        assert engine._service.options.max_queued_requests is None
        endless = engine.generate(DAYS, {"max_new_tokens": 8000, "ignore_eos": True}, stream=True)
        next(endless)
        endless.close()
        time.sleep(0.5)
        assert not engine._service.engine.open
    assert children_of(os.getpid()) == before
    with pytest.raises(RuntimeError, match="shut down"):
        engine.generate(DAYS)


def test_a_failed_start_raises_and_leaves_no_process():
    before = children_of(os.getpid())
    with pytest.raises(ValueError, match="--no-such-flag"):
        finback.Engine(SMOLLM, no_such_flag=1)
    with pytest.raises(RuntimeError, match="has shape"):
        finback.Engine(SMOLLM, json_model_override_args={"intermediate_size": 64})
    assert children_of(os.getpid()) == before
