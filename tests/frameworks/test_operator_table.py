"""The table of operators in the manual. To write it again, run this file as a script."""

from pathlib import Path

from nnmcu.importers import keras, onnx, tflite

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
START, END = "<!-- operators: generated -->\n", "<!-- end of operators -->\n"


def by_module(operators):
    """Names under the module that translates them, which is a family of operators."""
    families = {}
    for name, operator in sorted(operators.items()):
        module = getattr(operator.build, "func", operator.build).__module__.rpartition(".")[2]
        families.setdefault(
            "operations" if name.startswith(("ops.", "tf.")) else module, []
        ).append(name)
    return families


def tables():
    formats = {
        "Keras": by_module(keras.LAYERS),
        "ONNX": by_module(onnx.OPERATORS),
        "TFLite": by_module(tflite.OPERATORS),
    }
    lines = []
    for title, families in formats.items():
        lines += ["", f"### {title} operators", "", "| Family | Names |", "|---|---|"]
        for family, names in sorted(families.items()):
            lines.append(f"| {family} | {', '.join(f'`{name}`' for name in names)} |")
    return "\n".join([*lines, "", ""])


def current(page):
    return page.partition(START)[0] + START + tables() + END + page.partition(END)[2]


def test_the_table_of_operators_is_current():
    page = PAGE.read_text(encoding="utf-8")
    assert page == current(page), "run: python tests/frameworks/test_operator_table.py"


if __name__ == "__main__":
    PAGE.write_text(current(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
