import re
import shutil
from pathlib import Path

from support.foreign_files import REFERENCE

PAGE = Path(__file__).parents[2] / "docs" / "migration.md"


def test_the_examples_run(tmp_path, monkeypatch):
    examples = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text(encoding="utf-8"))
    assert examples
    for file in (REFERENCE / "files").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    monkeypatch.chdir(tmp_path)
    names = {}
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"{PAGE.name}, example {number}", "exec"), names)
