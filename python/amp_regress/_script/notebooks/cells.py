"""The code cells of an .ipynb file, each as a source file of its own. It needs no PyTorch."""

import json
import linecache
from pathlib import Path


def read_cells(notebook: Path) -> dict[str, str]:
    """Each by a name such as "/home/me/train.ipynb#cell-3", numbered as "Run All" numbers them.

    From then on `linecache` knows them. Raises ValueError for a file that is no Python notebook.
    """
    try:
        document = json.loads(notebook.read_bytes())
    except OSError as error:
        raise ValueError(f"{notebook}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{notebook}: this is not a notebook's JSON: {error}") from None
    try:
        language = document.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        sources = ["".join(x["source"]) for x in document["cells"] if x["cell_type"] == "code"]
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"{notebook}: it has no list of cells as in nbformat 4") from None
    if not str(language).lower().startswith("python"):
        raise ValueError(f"{notebook}: its kernel is for {language}, and not for Python")
    numbered = enumerate((each for each in sources if each.strip()), 1)
    cells = {f"{notebook.resolve()}#cell-{number}": source for number, source in numbered}
    for name, source in cells.items():
        remember(name, source)
    return cells


def remember(name: str, source: str) -> None:
    """For tracebacks and findings. Without a time of change, `linecache` never drops an entry."""
    lines = source.replace("\r\n", "\n").removesuffix("\n").split("\n")
    linecache.cache[name] = len(source), None, [f"{line}\n" for line in lines], name
