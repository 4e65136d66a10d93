"""What the model is given as its prompt, and how its output goes on from that."""

import json
from unittest import mock

import jax
import numpy as np
import pytest

import specjax as sj
from specjax.cli import main
from specjax.inputs import prompts
from tests.support import pieces
from tests.support.pieces import BOS, NEXT, SPACED_B, TEMPLATE, spelled

TOOL = {"type": "function", "function": {"name": "tide"}}
KEYWORDS = {"tools": [TOOL], "chat_template_kwargs": {"enable_thinking": False}}
FLAGS = ["--tools", json.dumps([TOOL]), "--chat-template-kwargs", '{"enable_thinking": false}']
THREE = ["a", [{"role": "user", "content": "a"}], "<s>"]  # the last has no text to go on from
ONLY_B = {"logit_bias": {SPACED_B: 90.0}, "max_new_tokens": 3}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return pieces.checkpoint(tmp_path_factory.mktemp("chat"), {"chat_template": TEMPLATE})


@pytest.fixture(scope="module")
def model(path):
    return sj.load(path, progress=False)


class Encoded(BaseException):
    """Ends a call once it has its first prompt's ids, so that nothing compiles."""


def given_to_the_model(call):
    def stop(card, tokens):
        raise Encoded(spelled(tokens))

    with mock.patch.object(prompts, "_checked", stop), pytest.raises(Encoded) as caught:
        call()
    return caught.value.args[0]


def admit(model, prompt, **keywords):
    decoder = sj.Decoder(model)
    with mock.patch.object(prompts, "_checked", lambda card, tokens: tokens):
        state = sj.init(decoder, [0], jax.random.key(0), max_new_tokens=0)
    sj.admit(decoder, state, 0, prompt, jax.random.key(0), **keywords)


@pytest.mark.parametrize(
    "function",
    [
        sj.generate,
        sj.stream,
        sj.rollout,
        admit,
        lambda model, x, **more: sj.init(sj.Decoder(model), x, jax.random.key(0), **more),
        lambda model, x, **more: sj.check("lookup", target=model, prompts=x, **more),
        lambda model, x, **more: sj.bench(model, [x], draft="lookup", **more),
        lambda model, x, **more: sj.ledger.estimate(model, x, draft="lookup", **more),
        lambda model, x, **more: sj.ledger.measure_costs(model, x, draft="lookup", **more),
        lambda model, x, **more: sj.training.sample(model, x, length=32, **more),
    ],
)
def test_every_function_passes_tools_and_variables_to_the_template(model, function):
    assert given_to_the_model(lambda: function(model, "x", **KEYWORDS)) == "[tide]u:x;>!"


@pytest.mark.parametrize(
    "command",
    [
        "generate",
        "bench --out out",
        "ledger --draft lookup",
        "check --draft lookup",
        "train medusa --length 32 --out out",
    ],
)
def test_every_command_passes_its_flags_and_a_records_system(command, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.jsonl").write_text('{"query": "x", "system": "y"}')
    flags = ["--target", str(path), "--prompts", "p.jsonl", "--prompt-key", "query", *FLAGS]
    assert given_to_the_model(lambda: main([*command.split(), *flags])) == "[tide]s:y;u:x;>!"


@pytest.mark.thorough
def test_a_records_tools_win_and_last_through_a_benchmarks_turns_and_files(model, tmp_path):
    own = {"type": "function", "function": {"name": "own"}}
    (file := tmp_path / "p.jsonl").write_text(json.dumps({"turns": ["x", "z"], "tools": [own]}))
    with mock.patch.object(prompts, "_checked", wraps=prompts._checked) as checked:
        result = sj.bench(model, file, draft="lookup", k=1, repeats=1, **KEYWORDS, **ONLY_B)
    turns = [spelled(call.args[1]) for call in checked.call_args_list]
    assert turns == ["[own]u:x;>!", "[own]u:x;a:bbb;u:z;>!"]
    result.save(tmp_path / "out")
    assert sj.benchmark.Benchmark.load(tmp_path / "out").questions == result.questions


def test_a_function_is_a_tool_and_a_last_message_can_be_continued(model):
    def tide(port: str):
        """Gives the tide.

        Args:
            port: Where.
        """

    chat = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]
    options = {"tools": [tide], "chat_template_kwargs": {"continue_final_message": True}}
    assert given_to_the_model(lambda: sj.generate(model, chat, **options)) == "[tide]u:x;a:y"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat": False, "tools": [TOOL]}, "can use tools, and that is turned off"),
        ({"chat": False, "chat_template_kwargs": {"a": 1}}, "can use a, and that is turned off"),
        ({"tools": TOOL}, "tools must list"),
        ({"chat_template_kwargs": "a"}, "must map names to values"),
        ({"chat_template_kwargs": {"max_length": 1}}, "cannot set max_length"),
    ],
)
def test_what_would_be_lost_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        sj.generate(model, "x", **options)


def test_a_template_without_tools_says_so(model):
    options = {"tools": [TOOL], "chat_template_kwargs": {"chat_template": pieces.TURNS}}
    with pytest.warns(UserWarning, match="no place for tools"):
        assert given_to_the_model(lambda: sj.generate(model, "x", **options)) == "u:x;"


def test_a_completion_keeps_its_first_space_and_a_chat_answer_does_not(model):
    free = sj.generate(model, THREE, chat=False, **ONLY_B)
    assert [result.text for result in free] == [" b b b", "b b b", "b b b"]
    stopped = sj.generate(model, THREE, chat=False, stop=" b", **ONLY_B)
    assert [(r.text, len(r.tokens)) for r in stopped] == [("", 1), ("b", 2), ("b", 2)]


@pytest.mark.thorough
def test_a_regex_sees_the_first_space_of_a_completion_alone(model):
    matched = sj.generate(model, THREE, chat=False, regex="b|x", **ONLY_B)
    assert [r.tokens[0] == SPACED_B for r in matched] == [False, True, True]
    assert {result.text for result in matched} <= {"b", "x"}
    assert sj.generate(model, "a", chat=False, regex=" b", **ONLY_B)[0].tokens[0] == SPACED_B


@pytest.mark.thorough
def test_a_completion_can_be_admitted_beside_a_chat(model):
    decoder, key = sj.Decoder(model), jax.random.key(0)
    state = sj.init(decoder, "a", key, **ONLY_B | {"max_new_tokens": 0}, stop=" b")
    state, _ = sj.step(
        decoder, sj.admit(decoder, state, 0, "a", key, chat=False, stop=" b", **ONLY_B)
    )
    assert (state.output(), bool(state.running[0])) == ([[SPACED_B]], False)


def test_the_tokenizers_eos_stops(tmp_path):
    tuned = pieces.load(tmp_path, {"eos_token": "<e>"}, specials=["<e>"])
    (result,) = sj.generate(tuned, "x", logit_bias={NEXT: 90.0})
    assert (result.tokens, result.stop_reason) == ([NEXT], NEXT)


@pytest.mark.parametrize("length", range(2, 9))
def test_training_texts_get_no_second_bos(model, length):
    chats = [model.card.tokenizer.encode(text) for text in ("a", "cd", "efg")] * 4
    rows = np.asarray(sj.training.read(chats, model, length=length).tokens)
    assert (rows[:, 0] == BOS).all() and (rows[:, 1] != BOS).all()
    whole = [token for chat in chats for token in [*chat[1:], pieces.EOS]]
    assert len(whole) - length < len(kept := rows[rows != BOS].tolist())
    assert kept == whole[: len(kept)]
