"""How a command reads its arguments, and how it lays out its help."""

import difflib
from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """A command that takes `--lr 0.1` for `lr=0.1`, and whose help names no parser's types."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        settings = next((p for p in self.params if p.name == "overrides"), None)
        if settings is not None:
            prefix = "--set=" if settings.param_type_name == "option" else ""
            args = _flags_as_settings(args, self._takes_value(ctx), prefix)
        return super().parse_args(ctx, args)

    def _takes_value(self, ctx: Any) -> dict[str, bool]:
        """For each of the command's own flags, whether a value follows it."""
        options: list[Any] = [p for p in self.get_params(ctx) if p.param_type_name == "option"]
        return {flag: not p.is_flag for p in options for flag in (*p.opts, *p.secondary_opts)}

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [p for p in self.params if p.param_type_name == "argument"]
        return [*(str(argument.metavar) for argument in arguments), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind, heading in (("argument", "Arguments"), ("option", "Options")):
            params: list[Any] = [p for p in self.get_params(ctx) if p.param_type_name == kind]
            if params:
                with formatter.section(heading):
                    formatter.write_dl([(_spelling(p), p.help or "") for p in params])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self.epilog:
            examples = "".join(f"  {line}\n" for line in self.epilog.splitlines())
            formatter.write(f"\nExamples:\n{examples}")


def _spelling(param: Any) -> str:
    if param.param_type_name == "argument":
        return param.metavar
    flags = " / ".join([*sorted(param.opts, key=len), *param.secondary_opts])
    return flags if param.is_flag else f"{flags} {param.metavar}"


def _flags_as_settings(args: list[str], own: dict[str, bool], prefix: str) -> list[str]:
    """Rewrite `--key VALUE`, `--key=VALUE`, `--key` and `--no-key` for keys of the recipe.

    A flag that looks like a slip for one of `own` is left for the parser to correct.
    """
    result: list[str] = []
    early: list[str] = []  # settings that stand before the first argument, which must come first
    waiting, has_argument = list(args), False
    while waiting and waiting[0] != "--":
        word = waiting.pop(0)
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if not word.startswith("--"):
            result += [word, *early]
            early, has_argument = [], True
        elif flag in own or difflib.get_close_matches(flag, own, cutoff=0.87):
            result.append(flag + equals + value)
            if own.get(flag) and not equals and waiting:
                result.append(waiting.pop(0))
        else:
            key = flag[2:].replace("-", "_")
            if not equals and waiting and _is_value(waiting[0]):
                value = waiting.pop(0)
            elif not equals:
                key, value = key.removeprefix("no_"), "false" if key.startswith("no_") else "true"
            (result if has_argument else early).append(f"{prefix}{key}={value}")
    return result + waiting


def _is_value(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return not word.startswith("--") and not (equals and key.replace(".", "").isidentifier())
