"""Small tokenizers, trained here, that are put together like those of the model families."""

import functools
import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.core.text.texts import random_texts

SPECIALS = ["<unk>", "<s>", "</s>"]
ADDED = [
    AddedToken("<|turn|>", special=True),
    AddedToken("<|turn|>user", normalized=False),
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=False),
    AddedToken("fox", single_word=True, normalized=False),
    AddedToken("Café ①", normalized=True),
    AddedToken("<mark>", normalized=True),
    AddedToken("<｜끝｜>", normalized=False),
]
MARKERS = SPECIALS + [token.content for token in ADDED]


def words(digits):
    return pre.Split(
        Regex(
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        "isolated",
    )


def cased_words(ending, digits):
    """Words that also end where lower case does, as gpt-oss, MiniMax and Mistral have them."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    lead = r"[^\r\n\p{L}\p{N}]?"
    return (
        rf"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = r"[\p{Han}]+|" + cased_words(ENDING, r"\p{N}{1,3}")
KIMI_WORDS = KIMI_WORDS.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/]", "]")


def byte_level(*splits, prefix=False, regex=False, **parts):
    last = pre.ByteLevel(add_prefix_space=prefix, use_regex=regex)
    return {"pre_tokenizer": pre.Sequence([*splits, last]), "decoder": decoders.ByteLevel()} | parts


def byte_fallback(strip=1, **parts):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=strip)] if strip else steps)
    model = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    return {"decoder": decoder, "post_processor": START, "model": model} | parts


START = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
END = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
STYLES = {
    "gpt2": byte_level(regex=True, post_processor=processors.ByteLevel()),
    "smollm": byte_level(pre.Digits(individual_digits=True), regex=True),
    "llama3": byte_level(
        words(r"\p{N}{1,3}"),
        post_processor=processors.Sequence([processors.ByteLevel(), START]),
        model={"ignore_merges": True},
    ),
    "qwen": byte_level(words(r"\p{N}"), normalizer=norm.NFC()),
    "bart": byte_level(
        prefix=True,
        regex=True,
        post_processor=processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
    ),
    "bloom": byte_level(pre.Split(Regex(r" ?[^(\s|[.,!?…。，])]+"), "isolated")),
    "llama2": byte_fallback(normalizer=norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])),
    "mistral": byte_fallback(pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": byte_fallback(
        strip=0,
        normalizer=norm.Replace(" ", "▁"),
        pre_tokenizer=pre.Split(" ", "merged_with_previous"),
    ),
    "exaone": byte_level(words(r"\p{N}"), normalizer=norm.NFKC()),
    "t5": {
        "normalizer": norm.NFKC(),
        "pre_tokenizer": pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()]),
        "post_processor": END,
        "decoder": decoders.Metaspace(),
    },
    "unknowns": {
        "normalizer": norm.NFKC(),
        "pre_tokenizer": pre.Metaspace(),
        "decoder": decoders.Metaspace(),
        "model": {"unk_token": "<unk>"},
    },
}


@functools.cache
def trained(style):
    """The text of its tokenizer.json."""
    parts = dict(STYLES[style])
    options = parts.pop("model", {})
    tokenizer = Tokenizer(models.Unigram() if style == "t5" else models.BPE(**options))
    for name, part in parts.items():
        setattr(tokenizer, name, part)

    is_byte_level = isinstance(parts["decoder"], decoders.ByteLevel)
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=SPECIALS,
        initial_alphabet=pre.ByteLevel.alphabet() if is_byte_level else [],
        limit_alphabet=300,
        show_progress=False,
    )
    corpus = random_texts(600, seed=0)
    if style == "t5":  # This trainer cannot limit the alphabet.
        corpus = ["".join(c for c in text if c < "\u0500") for text in corpus]
        trainer = trainers.UnigramTrainer(
            vocab_size=1500, special_tokens=SPECIALS, unk_token="<unk>", show_progress=False
        )
    tokenizer.train_from_iterator(corpus, trainer)

    file = json.loads(tokenizer.to_str())
    vocabulary = file["model"]["vocab"]
    if options.get("byte_fallback"):
        for byte in range(256):
            vocabulary.setdefault(f"<0x{byte:02X}>", len(vocabulary))
    if options.get("ignore_merges"):
        del file["model"]["merges"][::5]  # Now some words can be reached only whole.
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_tokens(ADDED)
    return tokenizer.to_str(pretty=True)


def write_folder(folder, file, **settings):
    """`file` is a tokenizer.json, as text or parsed. `settings` go in tokenizer_config.json."""
    text = file if isinstance(file, str) else json.dumps(file)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def load(driver, folder, file):
    """Gives the driver this tokenizer.json, and returns the oracle for it."""
    driver("load", folder=write_folder(folder, file))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)
