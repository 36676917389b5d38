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


def test_readme_names_the_packages_that_make_installs():
    script = (ROOT / "scripts" / "install-system-packages").read_text()
    packages = " ".join(re.findall(r'packages="(.*?)"', script, re.DOTALL)).split()
    assert [name for name in packages if f"`{name}`" not in PAGES[0].read_text()] == []
