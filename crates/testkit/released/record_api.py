"""Writes api.txt: the path of every item in a release's documentation. Usage: record_api.py DOC_FOLDER OUT_FOLDER

Each line is a rustdoc link. A prefix such as `field@` tells a field from a method of the same name.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

CRATES = ["hilt_executor", "hilt_harmony", "hilt_kernels", "hilt_protocol", "hilt_serve", "hilt_testkit"]
# From the kind in an anchor of an item's page to the prefix of a link.
MEMBER_PREFIXES = {
    "associatedconstant": "",
    "associatedtype": "",
    "method": "fn@",
    "structfield": "field@",
    "tymethod": "fn@",
    "variant": "",
}
# From the first of these sections on, a page lists the methods of other types and traits.
OTHERS_METHODS = re.compile(r'id="(?:deref-methods|[a-z]+-implementations|foreign-impls|implementors)')


def module_items(module: str, page: str) -> Iterator[str]:
    yield f"mod@{module}"
    for name in re.findall(r'id="reexport\.(\w+)"', page):
        yield f"{module}::{name}"


def members(item: str, page: str) -> Iterator[str]:
    own_part = OTHERS_METHODS.split(page)[0]
    for kind, name in re.findall(r' id="(\w+)\.([A-Za-z]\w*)"', own_part):
        if kind in MEMBER_PREFIXES:
            yield f"{MEMBER_PREFIXES[kind]}{item}::{name}"


def paths(docs: Path, crate: str) -> Iterator[str]:
    for file in (docs / crate).rglob("*.html"):
        page = file.read_text()
        # A redirection stands at the private path of an item that is exported elsewhere.
        if file.name == "all.html" or "<title>Redirection</title>" in page:
            continue
        module = "::".join(file.parent.relative_to(docs).parts)
        if file.name == "index.html":
            yield from module_items(module, page)
            continue
        kind, name = file.stem.split(".")
        prefix = "macro" if kind == "attr" else kind
        yield f"{prefix}@{module}::{name}"
        yield from members(f"{module}::{name}", page)


def main() -> None:
    docs = Path(sys.argv[1])
    found = {path for crate in CRATES for path in paths(docs, crate)}
    ordered = sorted(found, key=lambda path: (path.split("@")[-1], path))
    Path(sys.argv[2], "api.txt").write_text("\n".join(ordered) + "\n")


if __name__ == "__main__":
    main()
