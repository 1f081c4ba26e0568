"""As AMP_REGRESS_WORKER_WRAPPER, runs a real GPU's jobs on an emulated one, and logs each.

STAND_IN_FAULTS maps the end of a cell's name to a list: what becomes of its first run, its second,
and so on. That is an error's message, "drift" for other numbers, or null for nothing.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

LOG = Path("jobs.jsonl")


def fault_for(cell):
    runs = sum(json.loads(line)["cell"] == cell for line in LOG.read_text().splitlines())
    for ending, faults in json.loads(os.environ.get("STAND_IN_FAULTS", "{}")).items():
        if cell.endswith(ending) and runs <= len(faults):
            return faults[runs - 1]
    return None


def with_fault(result, fault):
    if fault == "drift":
        for step in result["trace"]["steps"]:
            step["loss"] *= 1.1
    elif fault:
        result["trace"] |= {"error": fault, "steps": []}
        result["resumed"] = None
    return result


def main():
    parent = socket.socket(fileno=os.dup(3))
    ours, theirs = socket.socketpair()
    os.dup2(theirs.fileno(), 3)
    subprocess.Popen(sys.argv[1:], pass_fds=[3])
    os.close(3)
    theirs.close()
    answers = ours.makefile()
    for line in parent.makefile():
        job = json.loads(line)
        variables = {name: os.environ.get(name) for name in ("NVIDIA_TF32_OVERRIDE",)}
        with LOG.open("a") as log:
            log.write(json.dumps(job | variables | {"pid": os.getpid()}) + "\n")
        fault = fault_for(job["cell"])
        scenario, device, settings = job["cell"].split("/", 2)
        if device.startswith("cuda_"):
            job["cell"] = f"{scenario}/emu_{os.environ['STAND_IN_PROFILE']}/{settings}"
        ours.sendall(json.dumps(job).encode() + b"\n")
        while (answer := answers.readline()) == "\n":
            parent.sendall(b"\n")
        if not answer:
            os._exit(70)  # At once, so that the socket does not close ahead of the process.
        parent.sendall(json.dumps(with_fault(json.loads(answer), fault)).encode() + b"\n")


if __name__ == "__main__":
    main()
