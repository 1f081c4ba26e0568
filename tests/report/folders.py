"""Output folders as other machines would send them."""

import json
import shutil
from contextlib import contextmanager

HOSTILE = (
    "</script></pre><!-- <img src=x onerror='document.title=1'> ]]> &amp; \"q\" | `c` **b** "
    "[a](b) @user {{script}} \\u003c é\u2028✓"
)


@contextmanager
def editing(folder):
    file = folder / "results.json"
    results = json.loads(file.read_text())
    yield results
    file.write_text(json.dumps(results))


def copy_as_real_gpu(source, target, device="cuda_h100"):
    """Relabels a folder of one emulated GPU's cells, since the tests have no real one."""
    shutil.copytree(source, target)
    with editing(target) as results:
        results["environment"] |= {"driver": "580.1", "cudnn": "9.1.0"}
        for cell in results["cells"]:
            cell["id"] = cell["id"].replace(cell["device"], device)
            cell |= {"device": device, "emulated": False}
    for file in list(target.glob("traces/*/*.json")):
        file.rename(file.with_name(f"{device}.{file.name.partition('.')[2]}"))
