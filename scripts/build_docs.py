"""Build the manual's site into build/site, and fail on any warning.

The pages under docs/ link to files outside it, such as the examples, which a site can't do. So they
are first copied to build/docs with those links redirected, and with the generated parts filled in.
"""

import json
import logging
import os
import queue
import re
import shutil
import sys
from collections.abc import Iterator
from logging.handlers import QueueHandler
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import zensical
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import truestep
from truestep.recipes.runner.registry import BUILT_IN, find_recipe

ROOT = Path(__file__).resolve().parents[1]
DOCS, STAGED, SITE = ROOT / "docs", ROOT / "build/docs", ROOT / "build/site"


def staged_path(source: Path) -> Path:
    """Return the file under build/docs that shows this file of the repository."""
    if source.is_relative_to(DOCS):
        return STAGED / source.relative_to(DOCS)
    if source.is_relative_to(ROOT / "examples"):
        return STAGED / source.relative_to(ROOT).with_suffix(".md")
    if source == ROOT / "CHANGELOG.md":
        return STAGED / "changelog.md"
    sys.exit(f"A page links to {source}, which is not part of the site.")


def stage_page(source: Path) -> None:
    """Copy a Markdown file to build/docs, with its links redirected and its tables generated."""
    target = staged_path(source)

    def redirect(link: re.Match[str]) -> str:
        linked = staged_path((source.parent / link[1]).resolve())
        return "](" + os.path.relpath(linked, target.parent)

    text = re.sub(r"\]\((?!https?:)([\w./-]+)(?=[#)])", redirect, source.read_text("utf-8"))
    text = re.sub(r"<!-- generated: keys -->", lambda _: "\n".join(key_sections()), text)
    target.write_text(text, "utf-8")


def stage_example(source: Path) -> None:
    code, target = source.read_text("utf-8"), staged_path(source)
    language = "python" if source.suffix == ".py" else "sh"
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(f"# {source.relative_to(ROOT)}\n\n````{language}\n{code}````\n", "utf-8")


def keys_of(settings: type[BaseModel]) -> dict[str, tuple[Any, str]]:
    """Return each key's default and description. A section's keys are named `section.key`."""
    keys = {}
    for name, field in settings.model_fields.items():
        # A subclass that only changes a default keeps the description of its base class.
        inherited = (getattr(base, "model_fields", {}).get(name) for base in settings.__mro__)
        text = next((each.description for each in inherited if each and each.description), "")
        default = field.get_default(call_default_factory=True)
        shown = ... if isinstance(default, BaseModel) else to_jsonable_python(default)
        keys[name] = (shown, " ".join(text.split()))
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                values = to_jsonable_python(default) if isinstance(default, kind) else {}
                mirrored = re.search(r"`ts\.(\w+)`", kind.__doc__ or "")
                fallback = f"See [{mirrored[0]}][truestep.{mirrored[1]}]." if mirrored else ""
                for key, (value, meaning) in keys_of(kind).items():
                    keys[f"{name}.{key}"] = (values.get(key, value), meaning or fallback)
    return keys


def as_yaml(value: Any) -> str:
    """Format a value as on the command line. `...`, the default of a section, shows nothing."""
    return "" if value is ... else "`" + re.sub(r'"([^"]+)"', r"\1", json.dumps(value)) + "`"


def key_table(settings: type[BaseModel], base: type[BaseModel] = BaseModel) -> Iterator[str]:
    """Yield the lines of a table of the keys that `settings` adds to `base`, or changes."""
    inherited = {} if base is BaseModel else keys_of(base)
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for key, (default, text) in keys_of(settings).items():
        if inherited.get(key) != (default, text):
            yield f"| `{key}` | {as_yaml(default)} | {text} |"
    yield ""


def key_sections() -> Iterator[str]:
    """Yield the lines of the sections that list the keys and presets of all recipes."""
    yield "## Every recipe\n"
    yield from key_table(truestep.Settings)
    recipes = {name: find_recipe(name) for name in sorted(BUILT_IN)}
    for name, recipe in recipes.items():
        settings = recipe.settings_class
        parent = next((n for n, r in recipes.items() if r in recipe.__mro__[1:]), None)
        yield f"## {name}\n"
        link = f"[{parent}](#{parent})" if parent else "[every recipe](#every-recipe)"
        yield f"These keys are added to those of {link}, or replace them.\n"
        yield from key_table(
            settings, recipes[parent].settings_class if parent else truestep.Settings
        )
        if presets := vars(recipe).get("presets"):
            yield "| Preset | Sets |\n|---|---|"
            for preset, values in presets.items():
                pairs = (f"`{key}={as_yaml(value)[1:]}" for key, value in values.items())
                yield f"| `{preset}` | {' '.join(pairs)} |"
            yield ""


def undocumented_names() -> list[str]:
    """Return the public names that have no entry in the built reference."""
    names = []
    for name in truestep.__all__:
        value = getattr(truestep, name)
        inner = value.__all__ if isinstance(value, ModuleType) else []
        names += [f"{name}.{each}" for each in inner if each not in truestep.__all__] or [name]
    html = "".join(page.read_text("utf-8") for page in (SITE / "reference").rglob("*.html"))
    return [name for name in names if f'id="truestep.{name}"' not in html]


def main() -> None:
    for folder in (STAGED, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(DOCS, STAGED)
    for page in (*DOCS.rglob("*.md"), ROOT / "CHANGELOG.md"):
        stage_page(page)
    for example in (ROOT / "examples").rglob("*"):
        if example.suffix in (".py", ".sbatch"):
            stage_example(example)

    # Zensical's strict mode covers links, but warnings about docstrings are only logged.
    logged: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger().addHandler(QueueHandler(logged))
    zensical.build(str(ROOT / "zensical.toml"), {"clean": True, "strict": True})
    if not logged.empty():
        sys.exit("The build has logged the warnings above.")
    if missing := undocumented_names():
        sys.exit(f"No page under docs/reference has these public names: {', '.join(missing)}")
    print(f"To read it: python3 -m http.server --bind 127.0.0.1 --directory {SITE}")


if __name__ == "__main__":
    main()
