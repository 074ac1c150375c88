import re
from pathlib import Path


def test_doctors_example_prints_what_the_page_shows(capsys):
    page = (Path(__file__).parents[2] / "docs/precision.md").read_text(encoding="utf-8")
    section = page.partition("## The doctor")[2]
    code, shown = re.findall(r"```(?:python|text)\n(.*?)```", section, re.DOTALL)
    exec(code, {"__name__": "example"})
    assert capsys.readouterr().out == shown
