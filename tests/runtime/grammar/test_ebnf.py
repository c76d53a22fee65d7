"""Grammars in EBNF, against Python's parsers and against every short text that they derive."""

import ast
import itertools
import json
import random
import re

import pytest

from tests.runtime.grammar.driver import Refused
from tests.support.program import ROOT

JSON = r"""
# A rule goes on until the next one starts.
root   ::= value
value  ::= object | array | string | number
         | "true" | "false" | "null"
object ::= "{" space ( member ( "," space member )* )? "}"
member ::= string ":" space value
array  ::= "[" ( value ( "," space value )* )? "]"
string ::= '"' ( [^"\\\x00-\x1f] | "\\" ["\\/bfnrt] )* '"'  # No \u.
number ::= "-"? ( "0" | [1-9] [0-9]{0,8} ) ( "." [0-9]+ )?
space  ::= ( [ \n] space )?
"""
SUMS = """
root ::= sum
sum ::= sum " + " product | product
product ::= factor | factor " * " product
factor ::= "(" sum ")" | name | [1-9]
name ::= name [a-z] | "v_"
"""


def test_answers_parse(real):
    for grammar, parse in ((JSON, json.loads), (SUMS, ast.parse)):
        answers = real.answers(grammar=grammar, audits=2, steps=60)
        assert len(set(answers)) >= 10
        for text in answers:
            parse(text)
    good = [json.dumps({"é 😀": [1.5, {"a": [[], None]}, 'say "x"']}, ensure_ascii=False), "{ \n }"]
    assert real.offered([*good, "[1,]", "[[1]", "01", ""], grammar=JSON) == good


def random_body(rng, depth):
    """Its text, and a function from each rule's texts to its own, of at most 4 characters."""

    def joined(left, right):
        return {a + b for a in left for b in right if len(a + b) <= 4}

    kind = rng.choice(["text", "rule", "rule"] + ["sequence", "choice", "repeat"] * depth)
    if kind == "text":
        text = rng.choice(["", "a", "b", "ab", "é"])
        return f'"{text}"', lambda _: {text}
    if kind == "rule":
        name = rng.choice(["root", "x", "y"])
        return name, lambda known: known[name]
    (first, left), (second, right) = (random_body(rng, depth - 1) for _ in range(2))
    if kind == "sequence":
        return f"{first} {second}", lambda known: joined(left(known), right(known))
    if kind == "choice":
        return f"({first} | {second})", lambda known: left(known) | right(known)
    sign, low, high = rng.choice([("?", 0, 1), ("*", 0, 4), ("+", 1, 4), ("{2,3}", 2, 3)])

    def repeated(known):
        powers = itertools.accumulate([left(known)] * high, joined, initial={""})
        return set().union(*list(powers)[low:])

    return f"({first}){sign}", repeated


@pytest.mark.parametrize(
    ("count", "form", "frame"),
    [
        (120, {}, "{}"),
        (30, {"reasoning": "qwen3", "thinking": True}, "b</think>{}"),
        (15, {"reasoning": "granite"}, "<think></think><response>{}</response>"),
    ],
    ids=["alone", "after reasoning", "before a closing tag"],
)
def test_random_grammars_offer_exactly_their_texts(tiny, count, form, frame):
    rng = random.Random(frame)
    texts = ["".join(t) for size in range(5) for t in itertools.product("abé", repeat=size)]
    offering = 0
    for _ in range(count):
        rules = {name: [random_body(rng, 2) for _ in range(2)] for name in ("root", "x", "y")}
        grammar = "".join(f"{name} ::= {a[0]} | {b[0]}\n" for name, (a, b) in rules.items())
        known, grown = None, dict.fromkeys(rules, frozenset())
        while known != grown:
            known = grown
            grown = {name: a[1](known) | b[1](known) for name, (a, b) in rules.items()}
        offered = []
        try:
            offered = tiny.offered(list(map(frame.format, texts)), grammar=grammar, **form)
            tiny.answers(grammar=grammar, walks=2, steps=6, audits=1, **form)
        except Refused as error:
            if "no answer can be found" not in str(error):
                raise
        assert offered == [frame.format(text) for text in texts if text in known["root"]], grammar
        offering += len(offered) > 3
    assert offering >= count / 4


@pytest.mark.parametrize(
    ("body", "regex"),
    [
        (r'"\x41\u00e9\U0001F600\t\"\\\e"', 'Aé😀\t"\\\\\x1b'),
        (r"[-a-c\]^]{2} [+-]", r"[-a-c\]^]{2}[+-]"),
        ("[^a-z] . [^]", "(?s)[^a-z].."),
        ('"a"{ 2 , } "b"{,1} | ', "a{2,}b?|"),
        ('"#" # "b"\r\n "c"', "#c"),
    ],
)
def test_spellings(tiny, body, regex):
    answers = tiny.answers(grammar=f"\ufeffroot ::= {body}")
    assert answers
    assert all(re.fullmatch(regex, text) for text in answers), answers


def test_the_manuals_grammar_gives_sql(tiny):
    manual = (ROOT / "docs" / "structured-output.md").read_text()
    (grammar,) = re.findall(r"```ebnf\n(.*?)```", manual, re.DOTALL)
    texts = ["SELECT a.b, c FROM a WHERE (c = 1 OR (b = 2 AND c = 3))", "SELECT FROM a"]
    assert tiny.offered(texts, grammar=grammar) == texts[:1]


def test_a_grammar_waits_for_a_marker(real):
    texts = ["hm</think>(1)", "(1)", "</think>)"]
    assert real.offered(texts, grammar=SUMS, after="</think>") == texts[:1]
    # Some of these tokens hold the end of a marker and a part of the answer.
    texts = ["<think>hm</think>((1) + v_a)", "(1)", "<think>(1)", "<think></think>\n1"]
    assert real.offered(texts, grammar=SUMS, reasoning="qwen3") == texts[:2]
    texts = [f"<think></think><response>{text}</response>" for text in ('["a"]', "(1)", "[1")]
    assert real.offered(texts, grammar=JSON, reasoning="granite") == texts[:1]


def test_long_chains_and_many_uses_of_a_rule(tiny):
    chain = "".join(f'r{n} ::= "a" r{n + 1} | "b"\n' for n in range(3000))
    grammar = f'root ::= r0\n{chain}r3000 ::= "c"'
    texts = ["a" * 3000 + "c", "a" * 700 + "b", "a" * 2999 + "c"]
    assert tiny.offered(texts, grammar=grammar) == texts[:2]
    doubling = "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(40))
    assert tiny.offered(["ab", "c"], grammar=f"root ::= r0\n{doubling}r40 ::= [ab]?") == ["ab"]


def test_an_ambiguous_grammar_cannot_keep_a_thread(tiny):
    with pytest.raises(Refused, match="make it unambiguous"):
        tiny(grammar='root ::= root root root | "z"', tokens=[tiny.encode("z") * 20_000])


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('start ::= "a"', "no rule named root"),
        ('start: "a"', "line 1, a rule must start as `name ::=` does"),
        ('root ::= "a"\n\n  b', "line 3, b is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2, root is defined twice"),
        ('root ::= "a\n"', "not closed"),
        ("root ::= [a", "not closed"),
        ('root ::= ("a"', r"\( is not closed"),
        ('root ::= "a")', "closes nothing"),
        ("root ::= [z-a]", "backwards"),
        (r'root ::= "\d"', "no escape"),
        (r'root ::= "\UFFFFFFFF"', "no escape"),
        ('root ::= "a"{3,2}', "a repeat must be"),
        ('root ::= "a"{99999999999}', "a repeat must be"),
        ("root ::= é", "é is out of place"),
        ("root ::= " + "(" * 100, "64 deep"),
        ('root ::= "(" root ")"', "no answer can be found that satisfies the grammar"),
        ('root ::= (("a"{1000}){1000}){1000}', "the grammar is past the compile budget"),
        ("#" * (2**20 + 1), "limit is 1048576"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(tiny, grammar, words):
    with pytest.raises(Refused, match=words):
        tiny(grammar=grammar)
