"""What the pages name outside their blocks exists: links, anchors, commands, files and methods."""

import re
import shlex
import subprocess
from collections import Counter
from functools import cache
from urllib.parse import unquote

import click
import pytest

from doubles.fake_command import FAKE_CODEX
from harness_host import Host, Session, blocking
from harness_host.cli import main
from harness_protocol import HostLink
from manual.pages import PAGES, TOKENS
from programs import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
FLAGS_OF_OTHERS = {
    "claude": "--print",
    "datamodel-codegen": "--input --output",
    "docker": "--ulimit",
    "gemini": "--acp --include-directories",
    "git": "--force",  # As a word to search for.
    "json2ts": "--no-additionalProperties",
    "llama-server": "--chat-template-file --ctx-size --mmproj --parallel",
    "uvicorn": "--timeout-graceful-shutdown",
}


def inline(page, *types):
    tokens = (child for token in TOKENS[page] for child in token.children or ())
    return [token for token in tokens if token.type in types]


def spans(page):
    return [token.content for token in inline(page, "code_inline")]


def links(page):
    """Each link into the project, as its file and its anchor."""
    for token in inline(page, "link_open", "image"):
        target = unquote(token.attrs.get("href") or token.attrs["src"])
        if not re.match(r"https?:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """GitHub's names for the page's headings."""
    tokens, seen = TOKENS[page], Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[index + 1].children)
            name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def subcommands(command):
    if not isinstance(command, click.Group):
        return {}
    context = click.Context(command)
    return {name: command.get_command(context, name) for name in command.list_commands(context)}


def flags_of(command):
    params = command.get_params(click.Context(command))
    return {flag: param for param in params for flag in (*param.opts, *param.secondary_opts)}


def flags_under(command):
    return set(flags_of(command)).union(*map(flags_under, subcommands(command).values()))


def is_a_command(words):
    """Whether the words fit `harness-host`. One in capitals stands for any."""
    command = main
    while words and words[0] in subcommands(command):
        command, words = subcommands(command)[words[0]], words[1:]
    if words and subcommands(command) and not (words[0].isupper() or words[0].startswith("-")):
        return False
    own = words[: words.index("--")] if "--" in words else words
    return set(FLAG.findall(" ".join(own))) <= set(flags_of(command))


@cache
def known_flags():
    texts = [subprocess.check_output([FAKE_CODEX, "--help"], text=True), *FLAGS_OF_OTHERS.values()]
    for path in (ROOT / "benchmarks").rglob("*.py"):
        texts += re.findall(r'add_argument\(\s*"(--.*?)"', path.read_text())
    return flags_under(main) | set(FLAG.findall(" ".join(texts)))


@each_page
def test_every_link_leads_to_a_file_and_a_heading_that_exist(page):
    broken = [
        f"{path.name}#{anchor}".rstrip("#")
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken, " ".join(broken)


@each_page
def test_every_command_and_flag_exists(page):
    lines = [line for span in spans(page) for line in re.findall(r"(?:^| )harness-host (.+)", span)]
    # The pages also leave the program's name out, as in `run --detach`.
    lines += [s for s in spans(page) if " " in s and s.split()[0] in subcommands(main)]
    assert [line for line in lines if not is_a_command(shlex.split(line))] == []
    assert set(FLAG.findall(" ".join(spans(page)))) - known_flags() == set()


@each_page
def test_every_file_of_the_project_exists(page):
    folders = r"(adapters|benchmarks|docs|examples|host/harness_host|schemas|tests|\.ci)/[\w./*-]*"
    paths = [span for span in spans(page) if re.fullmatch(folders, span)]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


@each_page
def test_every_method_of_a_host_or_a_session_exists(page):
    owners = {"host": (Host, blocking.Host, HostLink), "session": (Session,)}
    calls = re.findall(r"(?<![\w.])(host|session)\.(\w+)\(", " ".join(spans(page)))
    unknown = {name for on, name in calls if not any(hasattr(each, name) for each in owners[on])}
    assert unknown <= {"send_tool_list_changed"}  # That `session` is the MCP SDK's.


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    listed = {path for path, _ in links(readme)}
    assert [page.name for page in others if page not in listed] == []


@pytest.mark.parametrize("line", ["stats", "sessions lst", "run --detatch", "status --detach"])
def test_a_wrong_command_would_be_noticed(line):
    assert not is_a_command(line.split())
