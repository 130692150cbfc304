"""Conversations on the null GPU, where their samples of many lengths meet CUDA graphs."""

import pytest

from tests.data.chat_templates import CHATML, random_chats, write_chat_tokenizer, write_records
from tests.integration.cuda.null_helpers import NULL_GPU_MARKS, assert_no_warnings, tiny_run, using
from tests.integration.cuda.null_runs import train_stop_and_resume

pytestmark = [*NULL_GPU_MARKS, pytest.mark.usefixtures("no_remembered_kernel_checks")]


def test_a_step_on_conversations_waits_only_once(tmp_path, capfd):
    tokenizer = write_chat_tokenizer(tmp_path / "chat", CHATML)
    source = write_records(tmp_path / "chats.jsonl", random_chats(60))
    data = f"tokenizer.name={tokenizer}", f"data.blend={source}"
    steps = train_stop_and_resume(*tiny_run(tmp_path, "gpt"), using("torch"), *data)
    assert_no_warnings("".join(capfd.readouterr()))
    assert {step.waits for step in steps} == {1}
