"""Settings as nested dicts, from TOML files and from `--key=value` arguments."""

import ast
import difflib
import os
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time
from pathlib import Path
from typing import Any

import tomli_w

Settings = dict[str, Any]
Source = Mapping[str, Any] | str | os.PathLike[str]

NONE = "None"  # TOML has no null
LARGEST_FILE = 2**24


def read_settings(source: Source) -> Settings:
    """The settings in a mapping or a TOML file."""
    if isinstance(source, Mapping):
        return nest(source.items())
    path = Path(source).expanduser()
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path} is not a config: it is past the limit of {LARGEST_FILE // 2**20} MiB.")
    try:
        return nest(tomllib.loads(path.read_text(encoding="utf-8-sig")).items())
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text, which TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None


def to_toml(settings: Settings) -> str:
    def spelt(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: spelt(item) for key, item in value.items()}
        if isinstance(value, list):
            return [spelt(item) for item in value]
        return NONE if value is None else value

    return tomli_w.dumps(spelt(settings))


def nest(pairs: Iterable[tuple[str, Any]]) -> Settings:
    """Dotted keys as nested dicts, with `-` in the first part read as `_`. Later pairs win."""
    settings: Settings = {}
    for key, value in pairs:
        first, *parts = key.split(".")
        value = _plain(value)
        for part in reversed(parts):
            value = {part: value}
        settings = merge(settings, {first.replace("-", "_"): value})
    return settings


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if not (value is None or isinstance(value, str | int | float)):
        raise ValueError(f"A setting is text, a number, a truth value, a list or a table, unlike {value!r}.")
    if isinstance(value, str) and value.lower() in ("true", "false"):  # as text, both would count as true
        return value.lower() == "true"
    return None if value == NONE else value


def merge(settings: Settings, *changes: Settings) -> Settings:
    merged = dict(settings)
    for key, value in (pair for change in changes for pair in change.items()):
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def flatten(settings: Settings, prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def check_keys(keys: Iterable[str], known: Collection[str], owner: str) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(sorted(known))}."
            raise ValueError(f"Unknown setting {key!r} for {owner}. {hint}")


def parse_value(text: str) -> Any:
    """A TOML value, or a Python literal as a wandb sweep agent writes them, or else the text."""
    with suppress(tomllib.TOMLDecodeError):
        value = tomllib.loads(f"value = {text}")["value"]
        return text if isinstance(value, date | time) else value
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError:
        return text


def parse_pairs(pairs: Iterable[str]) -> Settings:
    """Settings from `key=value` texts."""
    return {key: _plain(parse_value(text)) for key, text in _split(pairs)}


def parse_flags(arguments: list[str]) -> tuple[Settings, list[str]]:
    """The settings in `--key=value`, `--key value` and `--key` (true), and the other arguments."""
    pairs, others, remaining = [], [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--"):
            others.append(argument)
            continue
        key, sign, text = argument[2:].partition("=")
        if not sign:
            text = remaining.pop(0) if remaining and not remaining[0].startswith("--") else "true"
        pairs.append((key, parse_value(text)))
    return nest(pairs), others


def parse_columns(pairs: Iterable[str]) -> Settings:
    """A table's columns from texts such as `observations=x,v`. Names stay text, whatever they look like."""
    return {field: names.split(",") if "," in names else names for field, names in _split(pairs)}


def _split(pairs: Iterable[str]) -> Iterator[tuple[str, str]]:
    for pair in pairs:
        key, sign, text = pair.partition("=")
        if not (key and sign):
            raise ValueError(f"Expected KEY=VALUE, not {pair!r}.")
        yield key, text
