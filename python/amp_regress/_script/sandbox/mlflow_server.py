"""Answers MLflow's client in place of its server, as far as logging a run needs.

MLflow has no switch, and its client reads back the experiment and the run that it has made. Runs
and models that the server really has can still be read from it.
"""

import re
from urllib.parse import parse_qs

_EXPERIMENT = "0"
_RUN = "0" * 32
_MODEL = f"m-{_RUN}"


def answer(path: str, query: str) -> object | None:
    """Returns None where there is nothing particular to say."""
    if (match := re.search(r"/api/[\d.]+/mlflow(?:-artifacts)?/(.+)", path)) is None:
        return None
    call, fields = match[1], {key: values[0] for key, values in parse_qs(query).items()}
    is_ours = _RUN in path or _RUN in query
    info = {
        "run_id": _RUN,
        "run_uuid": _RUN,
        "run_name": "amp_regress",
        "experiment_id": _EXPERIMENT,
        "status": "RUNNING",
        "lifecycle_stage": "active",
        "artifact_uri": f"mlflow-artifacts:/{_EXPERIMENT}/{_RUN}/artifacts",
    }
    if call == "experiments/create":
        return {"experiment_id": _EXPERIMENT}
    if call in ("experiments/get", "experiments/get-by-name"):
        experiment = {
            "experiment_id": fields.get("experiment_id", _EXPERIMENT),
            "name": fields.get("experiment_name", "Default"),
            "lifecycle_stage": "active",
        }
        return {"experiment": experiment}
    if call == "runs/create" or (call == "runs/get" and is_ours):
        return {"run": {"info": info}}
    if call == "runs/update":
        return {"run_info": info}
    if call in ("logged-models", f"logged-models/{_MODEL}"):
        model = {
            "model_id": _MODEL,
            "experiment_id": _EXPERIMENT,
            "name": "model",
            "status": "LOGGED_MODEL_READY",
            "artifact_uri": f"mlflow-artifacts:/{_EXPERIMENT}/models/{_MODEL}/artifacts",
        }
        return {"model": {"info": model}}
    return {} if is_ours or call == "server-info" else None
