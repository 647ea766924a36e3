"""Tiny data files and saved models, for running the examples without a download."""

import itertools

import transformers

import demo
import pretrain

CLASSES = {"card": "card_arrival", "refund": "refund", "money": "top up"}
_OPENINGS = ("where is", "i need", "i lost", "send", "help with", "i want")
_ENDINGS = ("", "now", "please", "today, please")


def write_text(file):
    demo.write_documentation(file)
    file.write_text(file.read_text("utf-8")[:20_000], "utf-8")
    return file


def write_labelled(file):
    """Sorted by label. One word of each text gives its class away."""
    rows = [
        f'"{opening} my {word} {ending}",{CLASSES[word]}\n'
        for word, opening, ending in itertools.product(CLASSES, _OPENINGS, _ENDINGS)
    ]
    file.write_text("".join(["text,category\n", *rows]))
    return file


def write_language_model(folder):
    tokenizer = pretrain.train_tokenizer(2 * [f" {word}" for word in CLASSES], vocabulary=300)
    tokenizer.save_pretrained(folder)
    transformers.set_seed(0)
    pretrain.make_llama(len(tokenizer), width=64, layers=1).save_pretrained(folder)
    return folder


def write_encoder(folder):
    words = sorted({*" ".join([*CLASSES, *_OPENINGS, *_ENDINGS, "my"]).split()})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    transformers.set_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return folder
