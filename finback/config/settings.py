"""Typed access to a checkpoint's JSON settings, with errors that name the key."""

from typing import Any

import msgspec

from finback.config.files import StartupError


class Settings:
    """A JSON object's values, read by type. A null counts as missing, and errors name the file."""

    def __init__(self, values: dict[str, Any], source: str = "config.json") -> None:
        self.source = source
        self.values = {key: value for key, value in values.items() if value is not None}

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        if key not in self.values:
            if default is ...:
                raise StartupError(f"{self.source} lacks {key}")
            return default
        try:
            # Hand-edited files write 4096 as "4096" or 4096.0 too.
            return msgspec.convert(self.values[key], kind, strict=False)
        except msgspec.ValidationError as error:
            raise StartupError(f"{self.source} has a bad {key}: {error}") from error

    def size(self, key: str, default: Any = ...) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise StartupError(f"{self.source} has a bad {key}: {value} is not positive")
        return value

    def token_ids(self, key: str) -> list[int]:
        """One id or a list of them."""
        given = self.values.get(key, [])
        ids = []
        for each in given if isinstance(given, list) else [given]:
            number = each.strip() if isinstance(each, str) else each
            try:
                ids.append(msgspec.convert(number, int, strict=False))
            except msgspec.ValidationError:
                raise StartupError(
                    f"{self.source} has a bad {key}: {each!r} is not a token's id, a whole number"
                ) from None
        return ids

    def require(self, key: str, *supported: Any) -> Any:
        """The first of the supported values is the default."""
        value = self.values.get(key, supported[0])
        if isinstance(value, str) and isinstance(supported[0], int):
            value = self.get(key, type(supported[0]))
        if value not in supported:
            raise StartupError(f"{self.source} sets {key} to {value!r}, which is not supported")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict), f"{self.source}'s {key}")
