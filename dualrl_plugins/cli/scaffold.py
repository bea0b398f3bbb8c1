"""Writes a new plugin package from the files in `template/`."""

import keyword
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path
from string import Template

from dualrl_plugins.core import registry

TEMPLATE = Path(__file__).with_name("template")


def new_plugin(name: str) -> Path:
    """Make the folder `name` in the working directory."""
    module, folder = name.lower().replace("-", "_"), Path(name)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name) or keyword.iskeyword(module):
        raise ValueError(
            f"{name!r} cannot name a package. Start with a letter, join letters and digits with - or _, "
            "and avoid Python's keywords."
        )
    if folder.exists():
        raise ValueError(f"{folder} already exists. Choose another name, or run this in another folder.")
    if module in {*sys.stdlib_module_names, *sys.modules, *packages_distributions()}:
        raise ValueError(f"{name!r} would hide the module {module}, which is installed. Choose another name.")
    if module in ("auto", *registry.available("divergence")):
        raise ValueError(f"The divergence {module!r} is taken. Choose another name.")
    folder.mkdir()
    for source in TEMPLATE.rglob("*.tmpl"):
        target = folder / str(source.relative_to(TEMPLATE).with_suffix("")).replace("MODULE", module)
        target.parent.mkdir(parents=True, exist_ok=True)
        text = Template(source.read_text(encoding="utf-8")).substitute(name=name, module=module)
        target.write_text(text, encoding="utf-8")
    return folder
