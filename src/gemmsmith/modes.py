"""The names that `precision` takes. They stand apart so that `enable` need not import NumPy."""

MODES = ("strict", "tf32", "tf32x3", "flex32", "int8", "fast")
