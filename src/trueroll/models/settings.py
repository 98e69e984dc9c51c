"""The values of a config.json, each checked as it is read."""

from collections.abc import Mapping
from typing import Any, NoReturn

from trueroll.core import ModelError

_LARGEST = 1e38  # Kernels hold numbers in float32.


class Settings:
    def __init__(self, values: Mapping[str, Any], name: str, prefix: str = "") -> None:
        """`name` is the model's. `prefix` says where in its config these values lie."""
        self.values, self.name, self._prefix = values, name, prefix

    def get(self, key: str, default: Any = None) -> Any:
        return default if (value := self.values.get(key)) is None else value

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def size(self, key: str, limit: int, default: int | None = None, low: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not low <= value <= limit:
            self.broken(key, value, f"a whole number from {low} to {limit}")
        return value

    def number(self, key: str, low: float, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value < _LARGEST:
            self.broken(key, value, f"a number of at least {low}")
        return float(value)

    def factor(self, key: str, default: float | None = None) -> float:
        """A number by which one may divide."""
        return self.number(key, 1e-9, default)

    def items(self, key: str, length: int) -> list[Any]:
        if not isinstance(value := self.get(key), list) or len(value) != length:
            self.broken(key, value, f"a list of {length}")
        return value

    def ids(self, key: str) -> list[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(number) is int for number in ids):
            self.broken(key, value, "a whole number or a list of them")
        return ids

    def section(self, key: str, defaults: Mapping[str, Any] | None = None) -> "Settings":
        if not isinstance(given := self.get(key, {}), Mapping):
            self.broken(key, given, "an object")
        values = {name: value for name, value in given.items() if value is not None}
        return Settings({**(defaults or {}), **values}, self.name, f"{self._prefix}{key}.")

    def require(self, implemented: Mapping[str, object]) -> None:
        """Refuse any other value of these keys."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                self.unimplemented(key, self.values[key], value)

    def unimplemented(self, key: str, value: object, implemented: object) -> NoReturn:
        raise ModelError(
            f"The config of {self.name} sets {self._prefix}{key} to {value!s:.200}, which trueroll's engine "
            f"does not implement (it has: {implemented}). Choose another model, or run this one on vLLM or "
            "SGLang and pass --upstream."
        )

    def broken(self, key: str, value: object, wanted: str) -> NoReturn:
        raise ModelError(
            f"The config of {self.name} has {self._prefix}{key} = {value!r:.80}; it must be {wanted}. "
            "Repair config.json."
        )
