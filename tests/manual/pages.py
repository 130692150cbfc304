"""Reads the manual's Markdown pages, and checks their links and the files that they name.

Here and in `names.py`, each check yields a line of text for each fault that it finds.
"""

import re
from collections import Counter
from functools import cache
from pathlib import PurePath
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from tests.helpers import ROOT

FOLDERS = ("benchmarks", "docs", "examples", "megalm", "tests", "tools")


class Page:
    """The headings, links and code of one Markdown file."""

    def __init__(self, path):
        self.path = path
        self.tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text("utf-8"))
        self.inline_tokens = [child for token in self.tokens for child in token.children or ()]

    def anchors(self):
        """Return each heading's anchor, as GitHub makes it."""
        anchors = set()
        counts = Counter()
        for index, token in enumerate(self.tokens):
            if token.type != "heading_open":
                continue
            title = "".join(child.content for child in self.tokens[index + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{anchor}-{counts[anchor]}" if counts[anchor] else anchor)
            counts[anchor] += 1
        return anchors

    def local_links(self):
        """Return the targets of the links and images, without those on the web."""
        targets = [token.attrGet("href") or token.attrGet("src") for token in self.inline_tokens]
        return [unquote(target) for target in targets if target and not urlsplit(target).scheme]

    def code_spans(self):
        return [token.content for token in self.inline_tokens if token.type == "code_inline"]

    def blocks(self, *languages):
        fences = [token for token in self.tokens if token.type == "fence"]
        return [fence.content for fence in fences if fence.info.strip() in languages]


read_page = cache(Page)


def manual_paths(root):
    front_pages = [root / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
    return [*front_pages, *sorted(root.glob("docs/*.md"))]


@cache
def repository_files():
    """Return the files under `FOLDERS` and at the top, as paths from the repository's root."""
    paths = [*ROOT.iterdir(), *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))]
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    return [PurePath(file.relative_to(ROOT)) for file in files]


def broken_links(page):
    for link in page.local_links():
        if not _resolves(link, page.path.parent, page.path):
            yield f"the link {link} leads nowhere"


def broken_mentions(text):
    """Check the pages that a source file's text names, as in `docs/config.md#limits`."""
    for mention in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", text):
        if not _resolves(mention, ROOT):
            yield f"{mention} does not exist"


def _resolves(link, folder, own_path=None):
    name, _, anchor = link.partition("#")
    target = (folder / name).resolve() if name else own_path
    if anchor and target.suffix == ".md":
        return target.exists() and anchor in read_page(target).anchors()
    return target.exists()


def unlinked_pages(root):
    readme, *others = manual_paths(root)
    links = read_page(readme).local_links()
    linked = {(root / link.partition("#")[0]).resolve() for link in links}
    for path in others:
        if path.resolve() not in linked:
            yield f"the README has no link to {path.relative_to(root)}"


def missing_files(page):
    """Check each path into `FOLDERS`, and each name of a Python file or an example config."""
    for code in [*page.code_spans(), *page.blocks("sh", "bash", "python", "yaml")]:
        for word in re.findall(r"[\w.*/$:~{}-]+", code):
            name = word.partition("::")[0].rstrip(".:")  # pytest takes FILE::TEST
            if not _names_no_missing_file(name):
                yield f"the file {name} does not exist"


def _names_no_missing_file(name):
    is_placeholder = re.search(r"[$~{:]|[A-Z]{3}", name) or name.startswith("/")
    if is_placeholder:
        return True
    folder, slash, _ = name.partition("/")
    if slash and folder in FOLDERS:
        return any(ROOT.glob(name))
    is_example_config = re.fullmatch(r"(\w*bert|gpt|blt|llama\d?|entropy)-[\w-]+\.yaml", name)
    if name.endswith(".py") or is_example_config:
        return any(file.match(name) for file in _files_with_suffix(PurePath(name).suffix))
    return True


@cache
def _files_with_suffix(suffix):
    return [file for file in repository_files() if file.suffix == suffix]
