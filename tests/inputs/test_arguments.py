import numpy as np
import pytest

import specjax as sj
from specjax.inputs.chat import ChatOptions
from specjax.inputs.prompts import encode_all
from tests.support.checkpoints import BOS, EOS, byte_tokenizer, llama, write

MESSAGES = [{"role": "user", "content": "hi"}]
CHAT = [BOS, *b"u:hi", EOS, *b"a:"]


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ("hi", [CHAT]),
        (MESSAGES, [CHAT]),
        ([{"role": "user", "content": [{"type": "text", "text": c} for c in "hi"]}], [CHAT]),
        ([4, 5], [[4, 5]]),
        (np.array([4, 5]), [[4, 5]]),
        (np.array([[4], [5]]), [[4], [5]]),
        (["hi", MESSAGES, (4, np.int64(5))], [CHAT, CHAT, [4, 5]]),
        (iter(["hi"]), [CHAT]),
    ],
)
def test_each_form_of_prompt(tiny, prompts, expected):
    assert encode_all(tiny().card, prompts, chat=ChatOptions()) == expected


def test_strings_go_raw_without_chat_or_without_a_template(tiny, tmp_path):
    assert encode_all(tiny().card, ["hi", MESSAGES], chat=ChatOptions(chat=False)) == [
        [BOS, *b"hi"],
        CHAT,
    ]
    assert encode_all(sj.load(write(tmp_path, llama())).card, "hi", chat=ChatOptions()) == [
        [BOS, *b"hi"]
    ]


def test_no_prompts_give_no_results(tiny):
    assert sj.generate(tiny(), []) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": [[1], []]}, "prompt 2 of 2: the prompt is empty"),
        ({"prompts": [1] * 600}, "600 tokens, and the target's context of 600"),
        ({"prompts": [1, 258]}, "token id 258 is outside"),
        ({"prompts": [-1]}, "token id -1 is outside"),
        ({"prompts": [1, 2.5]}, "a prompt is a string"),
        ({"prompts": None}, "a prompt is a string"),
        ({"prompts": b"hi"}, "a prompt is a string"),
        ({"prompts": [{"role": "user"}]}, "a prompt is a string"),
        ({"prompts": [{"role": "tool", "content": ""}]}, "no tools here"),
        ({"prompts": [{"role": "user", "content": None}]}, "content must be text"),
        ({"prompts": [{"role": "user", "content": [{"type": "image"}]}]}, "content must be text"),
        ({"prompts": "\ud800"}, "not valid Unicode"),
        ({"temperature": -1}, "temperature must be a number from 0"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": float("inf")}, "temperature must be"),
        ({"temperature": [0.5, 1]}, "temperature has 2 values for 1 prompts"),
        ({"max_new_tokens": -1}, "max_new_tokens must be an integer of at least 0"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be"),
        ({"k": -1}, "k must be an integer from 0 to 256"),
        ({"k": 10**9}, "k must be"),
        ({"seed": -1}, "seed must be"),
        ({"seed": "0"}, "seed must be"),
        ({"batch_size": 0}, "batch_size must be an integer of at least 1"),
        ({"rule": "kind"}, "unknown rule 'kind'"),
        ({"draft": "gpt2"}, "unknown draft 'gpt2'.* or a model from specjax.load"),
        ({"draft": 3}, "draft must be a model from specjax.load"),
        ({"target": "gpt2"}, "target must be a model from specjax.load"),
    ],
)
def test_bad_arguments_are_named(tiny, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sj.generate(**{"target": tiny(), "prompts": "hi"} | options)


def test_two_swapped_tokens_make_another_tokenizer(tiny, tmp_path):
    swapped = byte_tokenizer()
    swapped["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    draft = sj.load(write(tmp_path, llama(), tokenizer=swapped))
    with pytest.raises(ValueError, match=r"different token mapping .* id 97 is 'b'"):
        sj.generate(tiny(), "hi", draft=sj.drafters.ModelDrafter(draft))
    assert isinstance(sj.Decoder(tiny(), draft=draft).drafter, sj.drafters.CrossTokenizer)
