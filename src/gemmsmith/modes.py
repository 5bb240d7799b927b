"""The names that `precision` takes, and the checks of keywords that `enable` shares with `matmul`.

They stand apart so that `enable` need not import NumPy.
"""

MODES = ("strict", "tf32", "tf32x3", "flex32", "int8", "fast")


def require_choice(name: str, value: object, choices: tuple[str, ...], others: str = "") -> None:
    if not (isinstance(value, str) and value in choices):
        error = ValueError if isinstance(value, str) else TypeError
        listed = ", ".join(map(repr, choices))
        raise error(f"{name} must be one of {listed}{others} (got {value!r})")


def require_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
