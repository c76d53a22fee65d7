"""Seeded random text that is hard on tokenizers."""

import random

WORDS = """the The THE quick brown fox jumps over lazy dog it's IT'S we'll they've I'm don't she'd
you're 'ſ hello world token tokens tokenizer aaaaaaa abababab snake_case camelCase x=y+1; f(a,b)
http://example.org/a?b=c naïve café Straße İstanbul ΟΔΟΣ привет мир 你好 世界 こんにちは 안녕하세요
مرحبا नमस्ते สวัสดี ﬁ ｆｕｌｌ ① ½ Ⅷ ㍿ ▁ ▁▁ Ġ <0x41> 👍🏽 👨‍👩‍👧 🇰🇷 ❤️ \ufffd""".split()  # noqa: SIM905
SPACES = [" "] * 8 + list("\n\n\t\r\v\f\x1c\x85\xa0\u1680\u180e\u2003\u2028\u200b\u3000\ufeff")
# These blocks have not changed since Unicode 9, so that every library's tables agree on them.
SCRIPTS = [
    (0x00, 0x7F),  # ASCII
    (0x21, 0x7E),
    (0x30, 0x39),
    (0xA0, 0x24F),  # Latin
    (0x300, 0x36F),  # combining marks
    (0x391, 0x3C9),  # Greek
    (0x400, 0x4FF),  # Cyrillic
    (0x5D0, 0x5EA),  # Hebrew
    (0x621, 0x669),  # Arabic
    (0x900, 0x97F),  # Devanagari
    (0xE01, 0xE3A),  # Thai
    (0x1100, 0x11FF),  # Hangul letters
    (0x2000, 0x206F),  # punctuation
    (0x3041, 0x30FF),  # kana
    (0x4E00, 0x4FFF),  # Han
    (0xAC00, 0xAD00),  # Hangul syllables
    (0x1D400, 0x1D454),  # mathematical letters
    (0x1F600, 0x1F64F),  # emoji
]
# Han has letters, numbers and symbols. The punctuation that goes with it is not part of it.
HAN_AND_NEIGHBOURS = "你好。世界、「々〇〆」a你B好cー・⺀〜한글漢字かなカナ㈠𠀀x"


def fragment(rng, specials):
    kind = rng.random()
    if kind < 0.35:
        return rng.choice(["", " "]) + rng.choice(WORDS)
    if kind < 0.55:
        return rng.choice(SPACES) * rng.choice([1, 1, 1, 2, 3, 9, 40])
    if kind < 0.62:
        return str(rng.randrange(10 ** rng.randint(1, 12)))
    if kind < 0.72 and specials:
        token = rng.choice(specials)
        return rng.choice([token, token, token, token[:-1], token.upper()])
    low, high = rng.choice(SCRIPTS)
    return "".join(chr(rng.randint(low, high)) for _ in range(rng.choice([1, 1, 2, 5, 20])))


def random_texts(count, seed, specials=()):
    rng = random.Random(seed)
    return [
        "".join(fragment(rng, specials) for _ in range(rng.randrange(14))) for _ in range(count)
    ]
