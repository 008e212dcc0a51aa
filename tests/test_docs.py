"""The manual's code runs. A `text` block right after a `python` block is its output."""

import re
import shlex

import pytest

from npurt.debug.predict import load_profile
from support import NPURT, PYTHON, ROOT, need_module, run, run_cleanly

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    pattern = rf"^```{language}\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


BUG = blocks(PAGES[0], "python")[0]
"""The program that the README shows, which is meant to fail."""


def python_for(code):
    if "import torch" not in code:
        return (PYTHON,)
    need_module("torch")
    return *NPURT, "simulate", "python"


def cases(language):
    return [pytest.param(*block, id=page.stem) for page in PAGES for block in blocks(page, language) if block != BUG]


@pytest.mark.parametrize(("code", "output"), cases("python"))
def test_a_python_block(tmp_path, code, output):
    (tmp_path / "example.py").write_text(code)
    printed = run_cleanly(*python_for(code), *["-m", "pytest"] * ("def test_" in code), "example.py", cwd=tmp_path)
    assert not output or printed == output


@pytest.mark.parametrize(("code", "output"), cases("sh"))
def test_a_shell_block(tmp_path, code, output):
    need_module("matplotlib")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    if "llama" in code:
        need_module("transformers")
    for words in map(shlex.split, code.splitlines()):
        start = words.index("npurt")
        variables = dict(word.split("=") for word in words[:start])
        result = run(*NPURT, *words[start + 1 :], cwd=tmp_path, **variables)
        assert result.stderr == "" or ("--dry" in words and "it fits" in result.stderr)


def test_the_manuals_profile_loads(tmp_path):
    (path := tmp_path / "profile.json").write_text(blocks(ROOT / "docs/sizing.md", "json")[0][0])
    assert load_profile(str(path)).links[-1].bandwidth == 12.5e9


def test_the_readmes_report_is_real_and_its_repair_works(tmp_path):
    code, script = BUG[0], tmp_path / "train.py"
    script.write_text(code)
    report = run(*python_for(code), "train.py", status=1, cwd=tmp_path).stderr.replace(f"{tmp_path}/", "")
    assert len(code.splitlines()) == 10 and report.endswith(blocks(PAGES[0], "text")[0][0])
    repair = re.search(r"The repair is `(.*?)`", PAGES[0].read_text())[1]
    script.write_text(code.replace("loss =", f"{repair}\nloss ="))
    assert float(run_cleanly(*python_for(code), "train.py", cwd=tmp_path)) > 0


def test_the_tutorials_all_reduce_races_without_its_wait(tmp_path):
    code = blocks(ROOT / "docs/tutorial.md", "python")[1][0]
    (tmp_path / "example.py").write_text(code.replace("    network.wait(compute)\n", ""))
    report = run(PYTHON, "example.py", status=1, cwd=tmp_path).stderr.replace(f"{tmp_path}/", "")
    assert "RaceError" in report and "all_reduce at example.py:13" in report


def test_the_manuals_driver_installs_and_conforms(tmp_path):
    page, site = ROOT / "docs/writing-a-driver.md", tmp_path / "site"
    (project := tmp_path / "project").mkdir()
    (project / "toy.py").write_text(blocks(page, "python")[0][0])
    (project / "pyproject.toml").write_text(blocks(page, "toml")[0][0])
    run(PYTHON, "-m", "pip", "install", "--target", site, project)
    assert "does not declare communicators" in run_cleanly(*NPURT, "conformance", "--driver", "toy", PYTHONPATH=site)


def test_the_cpu_driver_conforms_with_nothing_skipped():
    assert re.search(r"\n\d+ passed in", run_cleanly(*NPURT, "conformance"))


def test_the_files_that_the_architecture_page_names_exist():
    tracked = [str(path) for top in ("npurt", "drivers", "tests", "docs") for path in (ROOT / top).rglob("*")]
    named = re.findall(r"`([\w/.-]+(?:\.py|\.txt|\.md)|\w+/[\w/.-]*)`", (ROOT / "docs/architecture.md").read_text())
    missing = [name for name in named if not any(path.endswith(f"/{name.rstrip('/')}") for path in tracked)]
    assert len(named) > 20 and [name for name in missing if not (ROOT / name).exists()] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
