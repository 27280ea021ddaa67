"""`python tests/floors.py` prints constraints that hold each dependency to its oldest release."""

import re
from pathlib import Path


def floors():
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    needs = text[text.index("dependencies = [") : text.index("[project.scripts]")]
    return dict(re.findall(r'"([\w-]+)(?:\[\w+\])?>=([\d.]+)', needs))


if __name__ == "__main__":
    for name, version in floors().items():
        print(f"{name}=={version}")
