import re
from pathlib import Path

import pytest

from cake.explain import explanations
from cake.explain.__main__ import page

ROOT = Path(__file__).parents[2]
DECLARED = sorted(
    {code for path in (ROOT / "src").rglob("*.py") for code in re.findall(r'\bCode\(\s*"(\w+)"', path.read_text())}
)


def test_no_code_lacks_its_examples(cli):
    assert len(DECLARED) > 60
    assert set(DECLARED) <= set(cli("explain", "--json").json["codes"]), "add its module to cake.explain.HOMES"
    known = explanations()
    lacking = [code for code in DECLARED if not known[code].why or known[code].wrong == known[code].right]
    assert not lacking, "add them to src/cake/explain/examples.toml"


@pytest.mark.parametrize("code", DECLARED)
def test_the_wrong_file_has_the_fault_and_the_right_one_is_proved(code, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("cake.machine.threads.MAX_TRIPS", 500)
    explained = cli("explain", code, "--json").json
    command = explained["command"].split()[1:]
    wrong, right = tmp_path / "wrong.py", tmp_path / "right.py"
    wrong.write_text(explained["wrong"])
    right.write_text(explained["right"])

    answer = cli(*command, wrong, "--json")
    reported = answer.json.get("diagnostics") or answer.json.get("hints", ())
    found = [each for each in reported if each["code"] == code]
    assert found, answer.out
    assert found[0]["file"] == str(wrong) and found[0]["line"] > 0
    assert answer.status == (explained["severity"] == "error")

    answer = cli(*command, right, "--json")
    assert answer.status == 0 and f'"{code}"' not in answer.out, answer.out
    answer = answer if command == ["check"] else cli("check", right, "--json", "--no-compile")
    assert answer.json["verdict"] == "proved", answer.out


def test_the_text_shows_the_file_and_its_repair(cli):
    text = cli("explain", "e303").out
    assert text.startswith("error[E303]: a proxy fence is missing")
    assert "def store(" in text and "\n+        cake.fence()\n" in text


def test_an_unknown_code_is_wrong_usage(cli):
    answer = cli("explain", "E999", "--json")
    assert answer.status == 2 and "E999" in answer.json["error"]


def test_the_page_is_current():
    current = (ROOT / "docs" / "diagnostics.md").read_text() == page()
    assert current, "run `python -m cake.explain > docs/diagnostics.md`"
