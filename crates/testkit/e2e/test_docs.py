"""The links in the README and in docs/: each one resolves, and together they reach every page."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from conftest import ROOT

README = ROOT.resolve() / "README.md"
PAGES = [README, *sorted((README.parent / "docs").rglob("*.md"))]

FENCED_BLOCK = re.compile(r"^ *(`{3,}|~{3,}).*?^ *\1 *$", re.MULTILINE | re.DOTALL)
COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)
CODE_SPAN = re.compile(r"(`+)(?:[^\n]|\n(?!\n))+?\1")
# An inline link or image, the definition of a reference, and an attribute in HTML.
LINK = re.compile(r"""\]\(<?([^)>\s]+)|^\[[^\]^]+\]: +(\S+)|<[^>]*\b(?:href|src)="([^"]+)""", re.MULTILINE)


def prose(markdown):
    return COMMENT.sub("", FENCED_BLOCK.sub("", markdown))


def anchors(markdown):
    """The ids that GitHub gives to the headings, and those written in HTML."""
    text = prose(markdown)
    found = set(re.findall(r'<[^>]*\b(?:id|name)="([^"]+)"', text))
    repeats = Counter()
    for heading in re.findall(r"^#{1,6} +(.*?) *$", text, re.MULTILINE):
        title = re.sub(r"\]\(.*?\)", "", heading)
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        found.add(f"{anchor}-{repeats[anchor]}" if repeats[anchor] else anchor)
        repeats[anchor] += 1
    return found


def relative_links(markdown):
    links = ("".join(groups) for groups in LINK.findall(CODE_SPAN.sub("code", prose(markdown))))
    return [link for link in links if not (urlsplit(link).scheme or urlsplit(link).netloc)]


def resolve(page, link):
    """The file that a link on the page leads to, and its anchor."""
    path, _, anchor = unquote(link).partition("#")
    return (page.parent / path).resolve() if path else page, anchor


def is_broken(page, link):
    file, anchor = resolve(page, link)
    if not (file.is_relative_to(README.parent) and file.exists()):
        return True
    return bool(anchor) and file.suffix == ".md" and anchor not in anchors(file.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(README.parent)))
def test_every_link_resolves(page):
    broken = [link for link in relative_links(page.read_text()) if is_broken(page, link)]
    assert not broken, f"broken links: {', '.join(broken)}"


def test_every_page_is_reachable_from_the_readme():
    unreached = set(PAGES) - {README}
    to_read = [README]
    while to_read:
        page = to_read.pop()
        linked = {resolve(page, link)[0] for link in relative_links(page.read_text())} & unreached
        unreached -= linked
        to_read += linked
    assert not unreached, f"nothing links to: {', '.join(sorted(page.name for page in unreached))}"


def test_links_and_headings_are_read_as_github_reads_them():
    markdown = (
        "# One request's `max_tokens`\n## [Limits](a.md)\n## Limits\n"
        "```sh\n# A comment\nx[0](not-a-link)\n```\n"
        "`f[0](neither)`, [a\n`link`](b.md#c), ![an image](d.png), [a site](https://example.com)\n"
        '[a reference][e]\n\n[e]: e.md\n<img src="f.svg">\n'
    )
    assert anchors(markdown) == {"one-requests-max_tokens", "limits", "limits-1"}
    assert relative_links(markdown) == ["a.md", "b.md#c", "d.png", "e.md", "f.svg"]
    assert all(is_broken(README, link) for link in ["docs/absent.md", "#absent", "docs/api.md#absent", "../"])
