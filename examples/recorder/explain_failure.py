"""python explain_failure.py RECORDING. It also writes explain.json and fix.patch."""

import sys

from delivery import build, gpu, make_step

import amp_regress

with gpu():
    model, optimizer, scaler = build()
    step = make_step(model, optimizer, scaler)
    print(amp_regress.explain(model, step, recording=sys.argv[1], out="."))
