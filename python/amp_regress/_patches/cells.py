"""The code cells of an .ipynb file, each as a source file of its own. It needs no PyTorch."""

import json
import linecache
import re
from pathlib import Path

_BEFORE_NUMBER = "#cell-"
# These only say how a cell is shown, timed or checked.
_IDLE_MAGIC = r"%%(time|capture|amp_regress)\b|%matplotlib\b|%(re)?load_ext +amp_regress\b"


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
    for number, cell in enumerate(document["cells"]):
        if cell["cell_type"] not in ("code", "markdown", "raw"):
            raise ValueError(
                f"{notebook}: cells[{number}] has an unknown type, {cell['cell_type']!r}"
            )
    if not str(language).lower().startswith("python"):
        raise ValueError(f"{notebook}: its kernel is for {language}, and not for Python")
    numbered = enumerate((each for each in sources if each.strip()), 1)
    cells = {f"{notebook.resolve()}{_BEFORE_NUMBER}{number}": source for number, source in numbered}
    for name, source in cells.items():
        remember(name, source)
    return cells


def notebook_of(name: str) -> Path | None:
    """None unless `name` is that of a cell."""
    path, _, number = name.rpartition(_BEFORE_NUMBER)
    return Path(path) if number.isdecimal() and path.lower().endswith(".ipynb") else None


def as_python(source: str) -> str:
    """With its idle magics as comments. IPython would run their cell under another name."""
    return re.sub(rf"^(?={_IDLE_MAGIC})", "#: ", source, flags=re.MULTILINE)


def with_cell(name: str, source: str) -> tuple[str, str] | None:
    """The notebook's text, and that with a new source, as `as_python` gives it, for one cell.

    None if the file is not laid out as Jupyter or Colab write it, so that all of it would change.
    """
    text = Path(name.rpartition(_BEFORE_NUMBER)[0]).read_bytes().decode(errors="replace")
    document = json.loads(text.removeprefix("\ufeff"))
    line_end = "\r\n" if "\r\n" in text else "\n"
    start, end = text[: text.index("{")], text[text.rindex("}") + 1 :]

    def written(indent: int, is_ascii: bool) -> str:
        body = json.dumps(document, indent=indent, ensure_ascii=is_ascii)
        return start + body.replace("\n", line_end) + end

    layouts = ((indent, is_ascii) for indent in (1, 2, 4) for is_ascii in (False, True))
    if (layout := next((each for each in layouts if written(*each) == text), None)) is None:
        return None
    cells = [
        x for x in document["cells"] if x["cell_type"] == "code" and "".join(x["source"]).strip()
    ]
    cell = cells[int(name.rpartition(_BEFORE_NUMBER)[2]) - 1]
    source = re.sub(rf"^#: (?={_IDLE_MAGIC})", "", source, flags=re.MULTILINE)
    if not "".join(cell["source"]).endswith("\n"):
        source = source.removesuffix("\n")
    is_by_line = isinstance(cell["source"], list)
    cell["source"] = re.findall(r"[^\n]*\n|[^\n]+", source) if is_by_line else source
    return text, written(*layout)


def remember(name: str, source: str) -> None:
    """For tracebacks and findings. Without a time of change, `linecache` never drops an entry."""
    lines = source.replace("\r\n", "\n").removesuffix("\n").split("\n")
    linecache.cache[name] = len(source), None, [f"{line}\n" for line in lines], name
