"""Python's methods, operators and printing in a template, against `transformers`."""

import pytest
import transformers
from conftest import TINY, prompt_text, serving

TEXT = ' héllo  wORLD\'s a,b,,c\tx\r\ny\x1cz\u2028 \u200b"q" <|im_end|\x85 '
DOCUMENTS = [{"b": [1, 2.0, 1e-7, 1e16, None, True], "a": {"it's": 'say "hi"\n\\'}, "": []}]
PRELUDE = "{% set s = messages[0].content %}{% set d = documents[0] %}{% set l = d.b %}"
EXPRESSIONS = r"""
[s, d, (1,), (), (1, 'a'), {}, l[1:], l + l, "'\"", '\x7f\xa0']
d | string, l[2], l[3], 1 / 3, 10 ** 20, none, true, nothing | string
'a' ~ l ~ l[2] ~ none ~ nothing ~ (1 ~ 2) ~ -1 ~ d.a | length
tools, tools is defined, tools is none, tools is iterable, s is iterable, s is sequence, d is sequence, 1 is sequence
s.strip(), s.lstrip(), s.rstrip(), s.strip(' h\x85'), s.strip(none), s | trim, s | trim(' h'), l | trim
s.split(), s.split(none, 2), s.split(','), s.split(',', 1), s.split(sep=',', maxsplit=2), s.split(maxsplit=0)
s.rsplit(), s.rsplit(none, 2), s.rsplit(',', 1), s.rsplit(',', maxsplit=-1), ''.split(), ''.split(',')
s.splitlines(), s.splitlines(true), 'a\n\n'.splitlines(keepends=true), ''.splitlines()
s.partition(','), s.rpartition(','), s.partition('#'), s.rpartition('#'), s.partition(',')[2]
s.removeprefix(' h'), s.removesuffix(' '), s.removeprefix('#')
s.find('l'), s.find('l', 4), s.find('l', 5, 9), s.rfind('l', 0, -3), s.find('', 99), s.index('o'), s.rindex('a')
s.count('l'), s.count('l', 4), 'ab'.count(''), s.count(',', none, 18)
s.startswith('é', 2), s.startswith(('x', ' h')), s.endswith('o', 0, 6), s.endswith(('x', 'y')), s.startswith('', 99)
'ab'.center(5), 'a'.center(4, '*'), 'ab'.ljust(4, 'é'), 'ab'.rjust(1), '-7'.zfill(4), 'ab' | center(7)
s.expandtabs(), s.expandtabs(3), s.expandtabs(tabsize=0)
s.title(), s.swapcase(), 'Straße'.casefold(), s.upper(), s.lower(), 'hELLO'.capitalize(), 'a-b cD' | title
'Ab Cd'.istitle(), s.istitle(), '12'.isdecimal(), '12'.isdigit(), 'a_1'.isidentifier(), '1a'.isidentifier()
s.isprintable(), 'é '.isprintable(), '\x1c '.isspace(), 'a1'.isalnum(), 'ab'.isalpha(), s.isascii(), 'a'.islower()
s.replace('l', 'L', 1), '-'.join(['a', 'b']), '{} {a:>3} {{}}'.format(1, a='x'), '{a}'.format_map({'a': 1})
l.index(2), l.index(none, -3), l.count(2), l.copy(), l[::-1].index(none), (1, 2).index(2), l[1:].count(none)
d.get('z'), d.get('z', 1), d.copy(), d.keys() | list, d.values() | list, d.items() | list, d | items | list
'%s' % s, '%s-%d' % ('a', 2), '%5.2f|%-4s|%03d|%x|%%' % (1.234, 'a', 7, 255), '%(a)s' % {'a': 1}, '%s' % l, '%s' % d
'%s %s' % (none, true), '%s' % l[2], '%s' % 2.0, '%r %r' % ('a', l), '%s' | format('a'), '{}'.format(l[2])
7 % 3, -7 % 3, 7 % -3, 7.5 % 2, 2 * 4 % 3 ** 2 % 5, (1 + 6) % (1 + 3) + 1, l | length % 4, 1 if(3)%2 else 0
'<%s>' % 'a' ~ '%' ~ '<%s>' % 'b' | upper, 'a' '%s' % 'b', ['%d' % (5 % 3)][0 % 1]
d | tojson, d | tojson(indent=2), d | tojson(indent='\t', sort_keys=true), s | tojson(true), l | tojson(false, 0)
l | join(','), l | map('string') | list, s | wordcount, 'a b c d e f g' | truncate(5, leeway=0), 'é'.encode() | length
'x' | int, 'x' | int(7), '3' | int, 'x' | float
[3, 1] | sort(true), d | dictsort(false, 'key', true), [{'a': 1}, {'a': 2}] | join('|', attribute='a')
range is callable, s is callable
""".strip().splitlines()
# The sandbox forbids changing a list or a dict.
REFUSED = ["l.append(1)", "l.pop()", "d.update({})", "d.pop('a')", "s.index('#')", "l.index(9)", "1 % 0", "s.split('')"]
ALL = [*EXPRESSIONS, *REFUSED]
TEMPLATE = PRELUDE + "".join(
    f"{{% if case == {case} %}}={{{{ ({text}) }}}}{{% endif %}}" for case, text in enumerate(ALL)
)
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def served():
    with serving(TINY / "llama3", "--chat-template", TEMPLATE) as url:
        yield url


def ours(url, expression):
    variables = {"case": ALL.index(expression)}
    return prompt_text(url, {"messages": MESSAGES, "documents": DOCUMENTS, "chat_template_kwargs": variables})


def theirs(expression):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY / "llama3")
    options = {"chat_template": TEMPLATE, "documents": DOCUMENTS, "case": ALL.index(expression)}
    return tokenizer.apply_chat_template(MESSAGES, tokenize=False, **options)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_prints_the_same(expression, served):
    assert ours(served, expression) == theirs(expression)


@pytest.mark.parametrize("expression", REFUSED)
def test_both_refuse(expression, served):
    with pytest.raises(Exception, match="unsafe|not found|not in list|by zero|empty separator"):
        theirs(expression)
    with pytest.raises(OSError, match="400"):
        ours(served, expression)
