"""How a command reads its arguments, and how it lays out its help."""

import difflib
from typing import Any

from typer.core import TyperCommand

from truestep.errors import InputError


class Command(TyperCommand):
    """A Typer command that accepts `--lr 0.1` for `lr=0.1`, and omits types from its help."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        settings = next((p for p in self.params if p.name == "overrides"), None)
        if settings is not None:
            prefix = "--set=" if settings.param_type_name == "option" else ""
            args = _flags_as_settings(args, self._takes_value(ctx), prefix)
            self._check_data_once(ctx, args)
        return super().parse_args(ctx, args)

    def _check_data_once(self, ctx: Any, args: list[str]) -> None:
        """Refuse a second `--data` or `data=`, which users give in the hope of reading both."""
        values, _, seen = self.make_parser(ctx).parse_args(list(args))
        settings = values.get("overrides")
        keys = [word.partition("=")[0].strip() for word in settings] if settings else []
        if (times := [*keys, *(param.name for param in seen)].count("data")) > 1:
            raise InputError(
                f"--data (or data=) is given {'twice' if times == 2 else f'{times} times'}, but a "
                "command reads one folder or file. Put the data, or links to it, in one folder, "
                "and give that."
            )

    def _takes_value(self, ctx: Any) -> dict[str, bool]:
        """Return, for each flag that the command declares, whether a value follows it."""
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


def _flags_as_settings(args: list[str], declared: dict[str, bool], prefix: str) -> list[str]:
    """Rewrite `--key VALUE`, `--key=VALUE`, `--key` and `--no-key` as `key=value`, after `prefix`.

    The flags in `declared` are left for the parser, and so are near misses, for which it suggests
    the right spelling. `declared` says whether a value follows each flag.
    """
    result: list[str] = []
    early: list[str] = []  # Settings before the first positional argument, moved behind it.
    waiting, has_argument = list(args), False
    while waiting and waiting[0] != "--":
        word = waiting.pop(0)
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if not word.startswith("--"):
            result += [word, *early]
            early, has_argument = [], True
        elif flag in declared or difflib.get_close_matches(flag, declared, cutoff=0.87):
            result.append(flag + equals + value)
            if declared.get(flag) and not equals and waiting:
                result.append(waiting.pop(0))
        else:
            key = flag[2:].replace("-", "_")
            if not equals and waiting and _is_value(waiting[0]):
                value = waiting.pop(0)
            elif not equals:
                key, value = key.removeprefix("no_"), "false" if key.startswith("no_") else "true"
            (result if has_argument or prefix else early).append(f"{prefix}{key}={value}")
    # After "--" every word is positional. Without any, the parser reports the missing argument.
    return result + waiting[:2] + (early if waiting[1:] else []) + waiting[2:]


def _is_value(word: str) -> bool:
    """Return whether `word` can be a flag's value: it is neither a flag nor `key=value`."""
    key, equals, _ = word.partition("=")
    return not word.startswith("--") and not (equals and key.replace(".", "").isidentifier())
