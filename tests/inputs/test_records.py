"""The records of common data sets, in JSON, gzip and Parquet."""

import gzip
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from specjax.benchmark import read_questions
from specjax.inputs.chat import ChatPrompt
from specjax.inputs.files import read_numbered, read_prompts
from specjax.inputs.files.corpus import read_corpus

USER, ANSWER = {"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}
SYSTEM = {"role": "system", "content": "s"}
HUMAN, GPT = {"from": "human", "value": "x"}, {"from": "GPT", "value": "y"}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
READ = [
    ({"prompt": "x", "completion": "y"}, "x", "y"),
    ({"prompt": [USER], "completion": [ANSWER]}, [USER], [ANSWER]),
    ({"prompt": "x", "question": "z", "chosen": "y", "context": "z"}, "x", None),
    ({"chosen": [USER, ANSWER], "rejected": [USER, ANSWER]}, [USER], "y"),
    ({"messages": [USER, ANSWER, USER, ANSWER]}, [USER, ANSWER, USER], "y"),
    ({"messages": [USER, ANSWER], "reference": "r"}, [USER], "r"),
    ({"conversations": [{"from": "system", "value": "s"}, HUMAN, GPT]}, [SYSTEM, USER], "y"),
    ({"Conversation": [USER]}, [USER], None),
    ({"question": "x", "answer": "y"}, "x", "y"),
    ({"instruction": "x", "input": "", "output": "y", "text": "z"}, "x", "y"),
    ({"instruction": "x", "input": "z", "output": "y"}, "x\n\nz", "y"),
    ({"custom_id": "1", "body": {"prompt": "x"}}, "x", None),
    ({"body": {"messages": [USER], "tools": TOOLS}}, ChatPrompt([USER], tools=TOOLS), None),
    ({"conversations": [HUMAN], "tools": json.dumps(TOOLS)}, ChatPrompt([USER], tools=TOOLS), None),
    ({"prompt": "x", "system": "s"}, ChatPrompt("x", "s"), None),
    ({"prompt": "x", "system": "", "tools": "[]"}, "x", None),
    ({"messages": [SYSTEM, USER], "system": "s"}, [SYSTEM, USER], None),
    (
        {"prompt": "x", "chat_template_kwargs": {"a": 1}},
        ChatPrompt("x", None, None, {"a": 1}),
        None,
    ),
]


def saved(path, records):
    text = "".join(json.dumps(record) + "\n" for record in records).encode()
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path)
    else:
        path.write_bytes(gzip.compress(text) if path.suffix.lower() == ".gz" else text)
    return path


@pytest.mark.parametrize("name", ["p.jsonl", "p.json.GZ", "p.parquet"])
@pytest.mark.parametrize(("record", "prompt", "reference"), READ)
def test_a_record_gives_its_prompt_and_its_reference(tmp_path, name, record, prompt, reference):
    (question,) = read_questions(saved(tmp_path / name, [record]))
    assert (question.prompt, question.reference) == (prompt, reference)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"query": "x"}, r"has \['query'\]; name another key with --prompt-key"),
        ({"question": "x", "instruction": "z"}, 'both "question" and "instruction"'),
        ({"question": "x", "choices": ["a", "b"]}, '"choices" would be left out'),
        ({"instruction": "x", "context": "z"}, '"context" would be left out'),
        ({"instruction": "x", "input": 3}, '"input" must be text'),
        ({"chosen": "Human: x Assistant: y"}, '"chosen" must be a list'),
        ({"prompt": ["x", "z"]}, '"prompt" must list objects'),
        ({"prompt": 3}, '"prompt" must be text or chat messages'),
        ({"conversations": [{"from": "Ann", "value": "x"}]}, "'Ann', which is no known role"),
        ({"messages": [SYSTEM, ANSWER]}, "no prompt before the assistant's answer"),
        ({"messages": [SYSTEM, USER], "system": "t"}, "another system message"),
        ({"prompt": "x", "tools": "tide"}, '"tools" is not valid JSON'),
        ({"prompt": "x", "tools": ["tide"]}, "tools must list JSON schemas"),
        ({"prompt": "x", "system": "\ud83d"}, "half a character"),
    ],
)
def test_a_record_that_could_be_misread_is_refused(tmp_path, record, message):
    with pytest.raises(ValueError, match=f"p.jsonl, line 2: .*{message}"):
        read_prompts(saved(tmp_path / "p.jsonl", ["fine", record]))


def test_a_key_chooses_the_prompt_in_any_format(tmp_path):
    records = [{"prompt": "p", "Query": "x", "messages": [USER, ANSWER]}]
    for path in saved(tmp_path / "p.jsonl", records), saved(tmp_path / "p.parquet", records):
        assert [read_prompts(path, key) for key in ("query", "messages")] == [["x"], [[USER]]]
        with pytest.raises(ValueError, match=r'(line|row) 1: the record has no "text"'):
            read_prompts(path, "text")
    (table := tmp_path / "p.csv.gz").write_bytes(gzip.compress(b"system;Query (en)\ns;x\n;z"))
    assert read_numbered(table, "query (en)") == [(2, ChatPrompt("x", "s")), (3, "z")]
    (text := tmp_path / "p.txt").write_text("x")
    with pytest.raises(ValueError, match="no keys"):
        read_prompts(text, "query")


def test_a_key_in_any_letter_case_keeps_its_reference(tmp_path):
    path = saved(tmp_path / "p.jsonl", [{"Question": "x", "Answer": "y"}])
    assert read_questions(path, prompt_key="Question")[0].reference == "y"


def test_parquet_adds_no_null_fields(tmp_path):
    tools = [{"name": "a", "parameters": {"x": 1}}, {"name": "b", "parameters": {"y": 2}}]
    call = {"role": "assistant", "tool_calls": [{"name": "a"}]}
    records = [{"messages": [USER, call, USER], "tools": tools}, {"prompt": "x"}]
    expected = [ChatPrompt([USER, call, USER], tools=tools), "x"]
    assert read_prompts(saved(tmp_path / "p.parquet", records)) == expected


@pytest.mark.parametrize("name", ["p.jsonl.gz", "p.parquet"])
def test_a_packed_file_that_is_cut_or_too_large_inside_is_refused(tmp_path, name, monkeypatch):
    path = saved(tmp_path / name, [{"prompt": "x" * 1000}] * 2000)
    with monkeypatch.context() as patch:
        patch.setattr("specjax.inputs.files.text.MAX_BYTES", 2**20)
        assert path.stat().st_size < 2**16
        with pytest.raises(ValueError, match="is larger than 1 MiB"):
            read_prompts(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} is not a (whole gzip|valid Parquet) file"):
        read_prompts(path)


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match=r"specjax\[parquet\]"):
        read_prompts(tmp_path / "p.parquet")


@pytest.mark.parametrize("name", ["c.jsonl.gz", "c.parquet"])
def test_a_corpus_keeps_a_chats_answer_and_its_tools(tmp_path, name):
    path = saved(tmp_path / name, [{"conversations": [HUMAN, GPT], "tools": TOOLS}, {"text": "t"}])
    assert read_corpus(path) == [ChatPrompt([USER, ANSWER], tools=TOOLS), "t"]
