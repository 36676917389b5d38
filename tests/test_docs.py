import re

import pytest

import agentenv_gym
from agentenv_gym.settings import Settings
from tests.support import ROOT, examples, printed_by, promised_by

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("code", examples(PAGES))
def test_example_prints_what_its_comments_say(code, offline):
    assert printed_by(code).splitlines() == promised_by(code)


def test_every_setting_and_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [
        x for x in (*Settings.model_fields, *agentenv_gym.__all__) if f"`{x}" not in manual
    ] == []


def test_every_link_leads_to_a_file_and_a_heading():
    def leads_somewhere(page, path, heading):
        target = page.parent / path if path else page
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if heading else []
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        return target.exists() and (not heading or heading in anchors)

    assert [
        (page.name, *link)
        for page in (*PAGES, *ROOT.glob("docs/libraries/*.md"))
        for link in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
        if not leads_somewhere(page, *link)
    ] == []


def test_readme_names_the_packages_that_make_installs():
    script = (ROOT / "scripts" / "install-system-packages").read_text()
    packages = " ".join(re.findall(r'packages="(.*?)"', script, re.DOTALL)).split()
    assert [name for name in packages if f"`{name}`" not in PAGES[0].read_text()] == []
