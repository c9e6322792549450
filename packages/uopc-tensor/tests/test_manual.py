"""The examples in docs/ and in every README run: each page in order, in one namespace and folder.

| Fence | Its lines |
|---|---|
| `python` | Are run. (`py` marks code that needs a download or another machine, and is not.) |
| `LANGUAGE output` | Are what the code above printed |
| `console` | Are commands after `$`, each with what it prints. `$ cat FILE` gives the file |

In what is printed, `...` stands for any text.
"""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from uopc.cli import main
from uopc.tensor.plans import cache

ROOT = Path(__file__).resolve().parents[3]
FENCED = re.compile(r"^```([^\n]*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# In backquotes: any Python file, and any path that starts at a package or at the top of the source.
SOURCE_PATH = re.compile(r"`([\w/-]+\.py|(?:packages|ir|lower|runtime|tensor)/[\w./-]+)`")
# What a page needs besides uopc-tensor.
NEEDS = {
    "docs/checkpoints.md": "safetensors",
    "docs/distributed.md": "mpi4py",
    "docs/onnx.md": "onnx",
    "docs/torch-compile.md": "torch",
}
# The tests of uopc-runtime-cuda run these.
ELSEWHERE = {"docs/gpus.md", "packages/uopc-runtime-cuda/README.md"}
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "docs/*.md", "packages/*/README.md")
    for path in sorted(ROOT.glob(pattern))
    if re.search("^```(python|console)$", path.read_text(encoding="utf-8"), re.MULTILINE)
]


def require_printed(expected, printed):
    if not doctest.OutputChecker().check_output(
        expected.strip(), printed.strip(), doctest.ELLIPSIS
    ):
        assert printed == expected  # It fails, and shows the difference.


def run_commands(session, capsys):
    for command, expected in re.findall(r"(?ms)^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)", session):
        program, *arguments = shlex.split(command)
        if program == "cat":
            Path(*arguments).write_text(expected, encoding="utf-8")
        else:
            assert program == "uopc"
            assert not {"generate", "--download"} & {*arguments}, "it downloads: fence it as sh"
            main(arguments)
            require_printed(expected, "".join(capsys.readouterr()))


@pytest.mark.parametrize("page", [page for page in PAGES if page not in ELSEWHERE])
def test_the_examples_hold(page, tmp_path, monkeypatch, capsys):
    if page in NEEDS:
        pytest.importorskip(NEEDS[page])
    monkeypatch.chdir(tmp_path)
    cache.forget_plans()  # As in a new process.
    text, names, printed = (ROOT / page).read_text(encoding="utf-8"), {}, ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            lines_before = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(lines_before + block[2], ROOT / page, "exec"), names)
            printed = "".join(capsys.readouterr())
        elif block[1].endswith(" output"):
            require_printed(block[2], printed)
        elif block[1] == "console":
            run_commands(block[2], capsys)


@pytest.mark.skipif(not PAGES, reason="the docs come only with a checkout")
def test_every_link_between_pages_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text(encoding="utf-8")))
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.skipif(not PAGES, reason="the docs come only with a checkout")
def test_every_source_file_that_a_page_names_exists():
    """A page may leave out the start of a path, as in `lower/cpu/` or `dots.py`."""
    patterns = ("*.py", "docs/*", "benchmarks/**/*", "packages/**/*")
    known = "".join(f"{path.as_posix()}\n" for each in patterns for path in ROOT.glob(each))
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")):
        prose = FENCED.sub("", page.read_text(encoding="utf-8"))
        named = SOURCE_PATH.findall(prose)
        missing = [name for name in named if f"/{name.rstrip('/')}\n" not in known]
        assert missing == [], f"{page.relative_to(ROOT)} names files that do not exist"
