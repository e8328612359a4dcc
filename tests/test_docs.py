import contextlib
import dataclasses
import functools
import io
import re
import shlex
from pathlib import Path

import pytest

from jaxlm.cli import COMMANDS, main
from jaxlm.cli.short_help import COMMON_FLAGS
from jaxlm.config import Config
from jaxlm.config.loading import presets
from jaxlm.config.values import flatten
from scripts import document_api, document_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@functools.cache
def flags():
    """The flags that each command's --help lists."""
    found = {}
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
            main([command, "--help-all" if command in COMMON_FLAGS else "--help"])
        found[command] = set(re.findall(r"(?m)^\W (?:-h, )?(--[\w.-]+)", output.getvalue()))
    return found


def test_the_configuration_page_describes_every_field_as_it_is():
    page = document_config.PAGE.read_text()
    assert page.partition(document_config.MARK)[2] == document_config.tables(), "run scripts/document_config.py"
    listed = re.findall(r"(?m)^\| `(\w+)` \|", page.partition("## Top level")[2].partition("## Each of")[0])
    assert sorted(listed) == sorted(name.rpartition(".")[2] for name in flatten(Config()))


def test_the_interface_and_the_examples_are_in_the_manual_as_they_are():
    for page, content in document_api.render_pages().items():
        assert page.read_text() == content, "run make docs"
    manual = (ROOT / "docs/extending.md").read_text()
    assert [file.name for file in ROOT.glob("examples/*.py") if f"examples/{file.name}" not in manual] == []


def test_every_preset_is_in_the_manual():
    assert [name for name in presets() if f"`{name}`" not in (ROOT / "docs/training.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_files_flags_and_settings_that_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\(([^)#:]+)[)#]", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for file, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", text):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (file or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    commands = "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).replace("\\\n", "")
    for command, arguments in re.findall(r"(?m)^jaxlm (\w+) (.*)", commands):
        assert {word for word in shlex.split(arguments, comments=True) if word.startswith("--")} <= flags()[command]

    sections = "|".join(field.name for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type))
    names = {name.replace("-", "_") for name in re.findall(rf"(?:`|--)((?:{sections})\.[\w-]+)", text)}
    names -= {"model.logits", "model.module", "model.norm"}  # attributes of the model, and not of its config
    settings = {name for name in names if not name.endswith((".py", ".log", ".pt", ".safetensors"))}
    assert settings <= set(flatten(Config()))
