"""The page of `agentenv-gym view`, in Chromium."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from agentenv_gym import InvalidArgument, Transcript
from agentenv_gym.chat.run_folder import Run, RunFolder
from agentenv_gym.cli.view import view
from agentenv_gym.evaluation import page

MARKUP = "</script><!--<img src=x onerror=\"document.title='run'\"><b>bold</b>"
SNAPSHOT = "snap-" + "0" * 24
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]


@pytest.fixture(scope="module")
def browser(offline):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # Chromium's own sandbox does not work for root.
    for argument in "--headless", "--no-sandbox", "--window-size=1400,900":
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as chrome:
        yield chrome


def episode(task_id, reward, command="ls", output="", **fields):
    call = {"id": "1", "function": {"name": "bash", "arguments": {"command": command}}}
    messages = [
        {"role": "user", "content": "Do it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": output},
    ]
    fields = {"ending": "submitted", "turns": 1, "commands": 1} | fields
    return Transcript(task_id=task_id, reward=reward, messages=messages, **fields)


def saved(path, episodes, **fields):
    with RunFolder(path).writing(Run(**fields)) as folder:
        folder.add(*episodes)
    return path


def show(browser, *runs):
    view(*runs, out=runs[0] / "page.html")
    browser.get((runs[0] / "page.html").as_uri())


def found(browser, selector):
    return WebDriverWait(browser, 60, 0.02).until(
        lambda x: x.find_elements(By.CSS_SELECTOR, selector)
    )


def texts(browser, selector):
    return [each.get_property("textContent") for each in found(browser, selector)]


def test_markup_and_escape_codes_stay_text_wherever_they_are(browser, tmp_path):
    output = f"{MARKUP}\x1b[31mred\x1b]0;title\x07\x00\u202e\r"
    everywhere = {"grader_output": MARKUP, "error": MARKUP, "undone": [MARKUP], "id": MARKUP}
    hostile = episode(MARKUP, 0, MARKUP, output, snapshot=SNAPSHOT, **everywhere)
    other = episode("__proto__", 1, snapshot="x; rm -r ~")
    show(browser, saved(tmp_path / "<i>run", [hostile, other], model=MARKUP, store="/my store"))
    shown = texts(browser, ".episode pre")
    assert shown[0] == f"AGENTENV_STORE='/my store' agentenv-gym shell {SNAPSHOT}"
    visible = f"{MARKUP}␛[31mred␛]0;title␇␀\\u{{202e}}␍"
    assert shown[1:] == ["Do it.", MARKUP, visible, MARKUP, MARKUP, MARKUP]
    assert texts(browser, "h1") == [f"<i>run {MARKUP}"]
    assert texts(browser, "td button") == [MARKUP, "__proto__"]
    found(browser, "td button")[1].click()
    assert texts(browser, ".episode pre") == ["Do it.", "ls"]
    assert browser.title == "<i>run" and not browser.find_elements(By.CSS_SELECTOR, "img, i")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_two_runs_stand_side_by_side_each_with_its_tree_of_forks(browser, tmp_path):
    before = [episode("a", 1), episode("b", 0, "before"), episode("b", None, ending="env_error")]
    after = [
        episode("b", 1, "root", id="root"),
        episode("b", 0, "child", id="child", parent="root"),
        episode("b", 1, "grandchild", parent="child", forked_at=1),
        episode("a", 1),
    ]
    show(browser, saved(tmp_path / "before", before), saved(tmp_path / "after", after))
    assert texts(browser, ".figures > :first-child b") == ["50.0%", "83.3%"]
    Select(found(browser, "select")[0]).select_by_visible_text("Largest change")
    assert texts(browser, "tbody tr:first-child td") == ["b", "0/1", "2/3", "+67"]
    found(browser, "td button")[0].click()
    assert texts(browser, ".tree b") == ["✗ 0", "lost", "✓ 1", "✗ 0", "✓ 1"]
    (deepest,) = found(browser, ".tree li li li > button")
    assert "forked after 1 turn" in deepest.text
    deepest.click()
    WebDriverWait(browser, 60, 0.02, [Exception]).until(
        lambda _: texts(browser, ".command") == ["before", "grandchild"]
    )


def test_a_large_run_shows_a_part_at_a_time_and_cuts_the_longest_texts(
    browser, tmp_path, monkeypatch
):
    monkeypatch.setattr(page, "MAX_CHARACTERS", 1_000_000)
    episodes = [episode(f"task-{n // 4:04}", n % 2, f"echo {n}") for n in range(10_000)]
    episodes[-1].messages[2]["content"] = "x" * 2_000_000
    show(browser, saved(tmp_path, episodes, k=4))
    assert texts(browser, ".figures b")[:2] == ["50.0%", "100.0%"]
    assert browser.execute_script("return document.querySelectorAll('body *').length") < 1500
    found(browser, ".tasks .more")[0].click()
    assert len(found(browser, "tbody tr")) == 200
    found(browser, "input")[0].send_keys("K-2499")
    found(browser, "td button")[0].click()
    found(browser, ".tree li > button")[3].click()
    WebDriverWait(browser, 60, 0.02, [Exception]).until(
        lambda _: texts(browser, ".command") == ["echo 9999"]
    )
    assert "characters are only in transcripts.jsonl" in texts(browser, ".episode pre")[2]


def test_a_page_never_replaces_a_runs_own_files(tmp_path):
    with pytest.raises(InvalidArgument, match="not a run's folder"):
        view(tmp_path)
    with pytest.raises(InvalidArgument, match=r"must name an \.html file"):
        view(saved(tmp_path, []), out=tmp_path / "transcripts.jsonl")
