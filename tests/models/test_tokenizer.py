import pytest

from specjax_models.files import Files
from specjax_models.tokenizer import Tokenizer
from tests import golden
from tests.checkpoints import BOS, EOS, byte_tokenizer, llama, write

HELLO = [{"role": "user", "content": "hi"}]


def test_a_conversation_matches_transformers_with_one_bos(tiny):
    chat = golden.read("tiny")["chat"]
    ids = tiny().card.tokenizer.encode_chat(chat["messages"])
    assert ids == chat["ids"] and ids.count(BOS) == 1


def test_saved_truncation_does_not_cut_prompts():
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tokenizer = Tokenizer(byte_tokenizer() | {"truncation": cut})
    assert tokenizer.encode("hello") == [BOS, *b"hello"]


def test_decoding_skips_special_tokens_and_padding_ids(tiny):
    assert tiny().card.tokenizer.decode([BOS, *"é".encode(), 9999, EOS]) == "é"


def test_a_token_listed_in_the_tokenizers_config_alone_is_known(tmp_path):
    config = {"added_tokens_decoder": {"258": {"content": "<|im|>", "special": True}}}
    tokenizer = Tokenizer.read(Files(write(tmp_path, llama(), tokenizer_config=config)))
    assert tokenizer.encode("hi<|im|>") == [BOS, *b"hi", 258]


def test_each_way_to_store_a_template_is_read(tmp_path):
    named = [{"name": "tools", "template": "t"}, {"name": "default", "template": "{{ eos_token }}"}]
    config = {"chat_template": named, "eos_token": {"content": "</s>"}}
    write(tmp_path, llama(), tokenizer_config=config)
    assert Tokenizer.read(Files(tmp_path)).encode_chat(HELLO) == [EOS]
    (tmp_path / "chat_template.jinja").write_text("{{ '<é>' | tojson }}", encoding="utf-8")
    assert Tokenizer.read(Files(tmp_path)).encode_chat(HELLO) == list('"<é>"'.encode())


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "the chat template failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_template_failures_are_named(template, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer(byte_tokenizer(), template).encode_chat(HELLO)
