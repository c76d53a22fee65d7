"""The template language, against Jinja2 as `transformers` sets it up."""

import random
import warnings

import jinja2
import pytest

from tests.core.text.driver import Driver, Refused
from tests.core.text.styles import write_folder

MESSAGES = [{"role": "user", "content": "Hello"}]
VARIABLES = {
    "s": "  Héllo, wörld-wide 한글 web\u3000\n",
    "quotes": 'it\'s "so"\\\t\x01\x7f\xa0\u2028🧪',
    "xs": [3, 1, 2, 3],
    "words": ["b", "A", "c", "a"],
    "d": {"b": 1, "a": [1.5, None, True, {}], "items": "shadowed", "é": {"k": []}},
    "rows": [{"n": "x", "v": 2, "in": {"k": 1}}, {"n": "Y", "v": 1, "in": {"k": 0}}, {"n": "z"}],
}

# One or more expressions a line, with " ; " between them.
EXPRESSIONS = r"""
1 + 2 * 3 - 4 ; 7 / 2 ; 4 / 2 ; -7 // 2 ; -7 % 3 ; 7 % -3 ; 7.5 // 2 ; -7.5 % 2 ; 2 ** 3 ** 2
2 ** -1 ; -2 ** 2 ; 1_000 + 1e3 ; 1e16 ; 1e15 ; 0.0001 ; 0.00001 ; 0.1 + 0.2 ; true + 1 ; -0.0
1 / 0 ; 1 + 'a' ; 'a' + none ; 'a' + nothing ; -s ; [1] + (2,) ; 1 < 'a' ; nothing < 1
'a' ~ 1 ~ none ~ nothing ~ [1] ; 'ab' * 2 ; 2 * [1] ; 'a' * -1 ; xs + [4] ; 1 ~ 2 * 3 ; 'a' "b"
1 < 2 < 3 ; 3 > 2 > 2 ; 1 == 1.0 == true ; [1, 2] < [1, 3] ; (1,) == [1] ; d == d ; 'é' >= 'z'
nothing == nothing ; nothing == none ; {'a': 1, 'b': 2} == {'b': 2, 'a': 1} ; xs <= xs
'll' in s ; 'b' in d ; 4 not in xs ; 1 in nothing ; 1 in none ; 1 in s ; not 1 in xs ; '' in ''
0 or 'x' ; 1 and [] ; none or nothing ; not [] ; 1 if 0 ; 1 if 0 else 2 if 0 else 3 ; 1, 2
() ; (1,) ; [1, [2, 'a'],] ; {'a': {'b': 1}} ; {1: 2, none: 3}[1] ; d ; [quotes, "'", nothing]
'\n\t\x41\u00e9\U0001F9EA\101\q\\\'' ; '}}' ; None ; True
xs[0] ; xs[-1] ; xs[9] ; xs.1 ; d.a.0 ; d['é'].k ; d.no ; d.no.more ; d['items'] ; none.a ; s[3]
d.items is callable ; xs['a'] ; nothing[0] ; s[-4] ; s[99] ; xs[nothing] ; d[none] ; s.nothing
d[xs] ; d[d] ; d[(1,)] ; d[xs] is defined ; xs in d ; d.get(xs)
xs[1:] ; xs[:-1] ; xs[::-1] ; xs[3:0:-2] ; xs[-9:9] ; xs[2:1] ; xs[::0] ; s[2:7] ; s[::-2]
s[-6:] ; xs[none:2] ; xs[::9] ; [][::-1] ; (1, 2)[:1] ; ''[1:]
range(3) | list ; range(5, 0, -2) | list ; range(2, 2) | list ; range(200000) ; range(1, 2, 0)
dict(a=1) ; dict(d, b=2) ; dict([('a', 1)], **{'z': 2}) ; namespace(a=1).a ; range(*[1, 3]) | list
strftime_now('%Y %%') ; nothing() ; s()
s.strip() ; s.lstrip() ; s.rstrip() ; s.strip(' Hé\n') ; s.split() ; s.split(None, 1) ; ''.split()
s.split(',') ; s.split(' ', 2) ; s.rsplit(' ', 1) ; s.rsplit(None, 1) ; s.split(maxsplit=0)
s.split('') ; 'aaa'.rsplit('aa') ; 'a\r\nb\n\nc\x0b'.splitlines() ; 'a\nb'.splitlines(true)
s.upper() ; s.lower() ; s.title() ; 'éA b'.capitalize() ; "it's 2nd".title() ; 'ß'.upper()
s.startswith('  H') ; s.endswith(('x', '\n')) ; s.startswith('H', 2) ; s.startswith(1)
s.replace('l', 'L') ; s.replace('l', '', 1) ; 'aé'.replace('', '-') ; 'ab'.replace('', '-', 1)
s.find('w') ; s.rfind('w') ; s.find('q') ; s.find('w', 10) ; s.find('w', -6) ; s.index('q')
s.rindex('l') ; s.count('w') ; s.count('') ; '-'.join(words) ; '-'.join(xs) ; '-'.join(d)
s.partition(',') ; s.rpartition('w') ; s.partition('q') ; s.rpartition('q')
'abc'.removeprefix('a') ; 'abc'.removesuffix('bc') ; 'abc'.removesuffix('a')
'12'.isdigit() ; ''.isdigit() ; 'é한'.isalpha() ; 'a1'.isalnum() ; ' \n'.isspace() ; 'a1'.islower()
'A b'.isupper() ; '{} {{{}}}'.format(1, 'a') ; '{1}{0}{k}'.format(1, 2, k=xs) ; '{}'.format()
'%s and %r, %d%%' % ('a', 'b', 2.7) ; '%05.1f %x' % (2.25, 255) ; '%s' % xs ; '%s %s' % 1
xs.index(2) ; xs.count(3) ; xs.copy() ; xs.append(1) ; xs.pop() ; d.update({}) ; xs.index(9)
d.get('b') ; d.get('no') ; d.get('no', 1) ; d.keys() | list ; d.values() | list ; d.items() | list
nothing | default('x') ; none | default('x') ; '' | d('x', true) ; nothing | default
s | length ; d | count ; nothing | length ; none | length ; 1 | length ; -1 | abs ; -1.5 | abs
s | trim ; 'xax' | trim('x') ; none | trim ; nothing | trim ; s | upper ; s | lower ; s | title
"it's a(b_c" | title ; 'aB' | capitalize
xs | string ; s | replace('l', 1) ; '%s-%s' | format(1, 2)
'a\n\nb\n' | indent ; 'a\n\nb' | indent(2, true, true) ; 'a\nb' | indent('> ', first=true)
'one two three four' | truncate(9) ; 'one two three four' | truncate(9, true, '!', 0) ; s | truncate
'12' | int ; ' -3.9 ' | int ; 'x' | int
'x' | int(7) ; 'ff' | int(base=16) ; 3.9 | int ; none | int
'1.5' | float ; 2 | float ; 'x' | float ; 2.5 | round ; 2.675 | round(2) ; 2.11 | round(1, 'ceil')
3 | round ; quotes | e ; '<' + '<' | safe + '&' ; '<' ~ '<' | safe ; '<' | safe | escape
d | tojson ; d | tojson(indent=2) ; d | tojson(sort_keys=true, separators=(',', ':')) ; [] | tojson
quotes | tojson ; quotes | tojson(ensure_ascii=true) ; {1: (2, 3), none: 1e100} | tojson
nothing | tojson ; xs | tojson(indent=0) ; xs | tojson(indent='\t') ; xs | tojson(wrong=1)
xs | first ; xs | last ; [] | first ; s | last ; d | first ; 'ab' | list ; d | list ; nothing | list
xs | join ; xs | join(', ') ; rows | join('|', attribute='n') ; xs | reverse | list ; s | reverse
xs | sort ; words | sort ; words | sort(true) ; words | sort(case_sensitive=true) ; [1, 'a'] | sort
rows[:2] | sort(attribute='in.k') ; rows[:2] | sort(attribute='no,v') ; d | dictsort
{'a': 2, 'b': 1} | dictsort(by='value') ; d | items | list
nothing | items | list ; xs | items | list
xs | unique | list ; words | unique | list ; xs | min ; words | max ; [] | max ; xs | sum
rows[:2] | max(attribute='v') ; rows[:2] | sum('v', 10)
xs | batch(3) | list ; xs | batch(3, 0) | list
words | map('upper') | list ; words | map('replace', 'a', 'z') | list ; none | map('upper') | list
rows | map(attribute='v') | list ; rows | map(attribute='v', default=0) | list
xs | select('odd') | list ; xs | reject('gt', 1) | list ; [0, 1, ''] | select | list
rows | selectattr('v') | list ; rows | rejectattr('v', 'defined') | list ; 1 if [] | select else 0
rows | selectattr('n', 'in', 'xz') | list ; nothing | selectattr('a') | list ; 1 | no_such_filter
6 is divisibleby 3 ; 6 is divisibleby(4) ; 2 is even ; 2 is not odd ; 1 is in xs ; 1 is eq 1
2 is lessthan 3 ; 2 is ge(2) ; 1 is ne 1 ; 1 is sameas true ; none is sameas none ; 'a' is lower
'a' is upper ; 'trim' is filter ; 1 is no_such_test ; not nothing is defined and 1
"""
TYPE_TESTS = "defined undefined none string mapping boolean true false integer float number"
SUBJECTS = "nothing, none, true, 0, 1.5, 's', xs, (1,), d, xs | select, range"

STATEMENTS = [
    *(
        f"{{% for x in [{SUBJECTS}] %}}{{{{ x is {test} }}}}{{% endfor %}}"
        for test in [*TYPE_TESTS.split(), "iterable", "sequence", "callable"]
    ),
    "{% if 0 %}a{% elif 0 %}b{% elif 1 %}c{% else %}d{% endif %}{% if 0 %}{% else %}e{% endif %}",
    "{% for x in xs if x > 1 %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0,"
    "loop.first, loop.last, loop.length, loop.previtem, loop.nextitem, loop.depth] }}{% endfor %}",
    "{% for x in [1, 1, 2] %}{{ loop.changed(x) }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for x in nothing %}a{% endfor %}",
    "{% for x in xs %}{% break %}{% else %}b{% endfor %}",
    "{% for x in xs %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}"
    "{% endfor %}",
    "{% for a in 'aé' %}{% for b in d %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{{ a }}",
    "{% for a, b in [[1]] %}{% endfor %}",
    "{% for x in none %}{% endfor %}",
    "{% set n = 0 %}{% for x in xs %}{% set n = n + x %}{{ n }}{% endfor %}{{ n }}",
    "{% if 1 %}{% set n = 1 %}{% endif %}{{ n }}{% set a, b = 1, 2 %}{{ b }}",
    "{% set ns = namespace(n=0, all=[]) %}{% for x in xs if ns.n < 4 %}{% set ns.n = ns.n + x %}"
    "{% set ns.all = ns.all + [x] %}{% endfor %}{{ ns.n, ns['all'], ns.no }}",
    "{% set ns = namespace() %}{% set ns.me = ns %}{% set ns.a = 1 %}{{ ns.me.me.a }}",
    "{% set d.b = 2 %}",
    "{% set t | trim | upper %} a{{ 1 }}{% set u = 1 %} {% endset %}[{{ t }}{{ u }}]",
    "{% filter upper | replace('A', '-') %}a{{ 'b' }}{% endfilter %}",
    "{% with xs = 1, y = xs %}{{ xs, y }}{% endwith %}{{ xs }}{{ y }}",
    "{% generation %}{% set g = 1 %}{{ g }}{% endgeneration %}{{ g }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(c=3, a=2) }}"
    "{{ m() }}",
    "{% macro m() %}{{ late }}{{ x }}{% set late = 2 %}{% endmacro %}{% set late = 1 %}{{ late }}",
    "{% macro m() %}{{ late }}{{ x }}{% endmacro %}{% set late = 1 %}"
    "{% for x in xs %}{{ m() }}{% endfor %}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(100) | length }}",
    "{% macro m(a) %}{{ varargs, kwargs }}{% endmacro %}{{ m(1, 2, z=3) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}<{{ caller(a) }}>{% endmacro %}{% call(v) m(1) %}{{ v + 1 }}{% endcall %}",
    "{% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "a\r\nb\rc {{ 'd\r\ne' }} { } }} %} #}\n\n",
    "{# {{ #}a{#-#} b {##} c",
    *("{{", "{{ }}", "{{ 1 +", "{{ 'a }}", "{# a", "{% if 1 %}", "{% endif %}", "{% raw %}a"),
    *("{{ (1 }}", "{{ 1 2 }}", "{{ a.'b' }}", "{{ ? }}", "{% break %}", "{% set %}", "{% do 1 %}"),
]


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    smallest = {"model": {"vocab": {"a": 0}, "merges": []}}
    folder = write_folder(tmp_path_factory.mktemp("jinja"), smallest)
    with Driver() as driver:

        def rendered(source):
            (folder / "chat_template.jinja").write_bytes(source.encode())
            driver("load", folder=folder)
            return driver("render", messages=MESSAGES, variables=VARIABLES)

        yield rendered


def expected_from(source):
    """Nothing, if Jinja2 fails."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About escapes that Python does not know.
            return render_jinja_template([MESSAGES], chat_template=source, **VARIABLES)[0][0]
    except Exception:  # A template can raise whatever Python can.
        return None


def differences(render, sources):
    found = []
    for source in sources:
        try:
            text = render(source)
        except Refused:
            text = None
        if text != (expected := expected_from(source)):
            found.append((source, text, expected))
    return found


def all_expressions():
    return [part for line in EXPRESSIONS.strip().split("\n") for part in line.split(" ; ")]


def test_a_list_in_a_namespace_can_be_a_queue(render):
    source = (
        "{% set ns = namespace(q=[]) %}{% for i in range(4) %}{{ ns.q.append(i) }}{% endfor %}"
        "{{ ns.q.pop(0) }}{{ ns.q.pop() }}{{ ns.q.pop(-2) }}{{ ns.q }}"
    )
    assert render(source) == jinja2.Template(source).render()
    with pytest.raises(Refused):
        render(source + "{{ ns.q.pop(1) }}")


def test_expressions(render):
    assert differences(render, ["{{ " + source + " }}" for source in all_expressions()]) == []


def test_statements(render):
    assert differences(render, STATEMENTS) == []


def test_white_space_around_tags(render):
    rng = random.Random(16)

    def text():
        return "".join(rng.choices([" ", "\t", "\n", "\r\n", "\xa0", "x"], k=rng.randrange(4)))

    def tag(inside, marks="%%"):
        before, after = rng.choices(["", "", "-", "+"], k=2)
        return "{" + marks[0] + before + f" {inside} " + after + marks[1] + "}" + text()

    def part():
        block = tag("if 1") + tag("1", "{}") + tag("endif")
        return rng.choice([block, tag("note", "##"), tag("set a = 1"), tag("2", "{}")])

    assert differences(render, [text() + part() + part() for _ in range(1000)]) == []


def test_random_damage_renders_or_is_refused(render):
    rng = random.Random(17)
    sources = STATEMENTS + ["{{ " + source + " }}" for source in all_expressions()]
    refusals = 0
    for _ in range(3000):
        first, second = rng.choices(sources, k=2)
        try:
            render(first[: rng.randrange(len(first))] + second[rng.randrange(len(second)) :])
        except Refused:
            refusals += 1
    assert 0 < refusals < 3000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "more than 800 levels"),
        ("{{ " + "(" * 9999 + ")" * 9999 + " }}", "more than 200 levels"),
        ("{{ " + "not " * 9999 + "1 }}", "more than 200 levels"),
        ("{{ 1" + " + 1" * 9999 + " }}", "more than 200 levels"),
        ("{% if 1 %}" * 9999, "more than 200 levels"),
        ("{{ 2 ** 64 }}", "does not fit in 64 bits"),
        ("a\n{{ messages[0].name.first }}", "failed at line 2: 'name' is undefined"),
        ("{{ raise_exception('No {' ~ 1) }}", r"^No \{1$"),
    ],
    ids=lambda value: value[:40],
)
def test_limits_and_messages(render, source, message):
    with pytest.raises(Refused, match=message):
        render(source)
