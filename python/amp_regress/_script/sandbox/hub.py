"""Lets a command believe that it has uploaded to the Hugging Face Hub.

An upload is a dialogue, part of which hf_xet holds outside Python, so the functions that start one
are replaced. The Hub's other changes are single requests, which are withheld like any other.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from amp_regress._script.sandbox import journal

_COMMIT = "0" * 40

# Those that this process believes it has created. The Hub has never heard of them.
_new_repositories: set[str] = set()


def guard_api(module: ModuleType) -> None:
    def url_of(api: Any, repo_id: str, repo_type: str | None) -> str:
        return f"{api.endpoint}/{'' if repo_type in (None, 'model') else f'{repo_type}s/'}{repo_id}"

    def create_repo(api: Any, repo_id: str, **options: Any) -> Any:
        token, repo_type = options.get("token"), options.get("repo_type")
        if "/" not in repo_id:
            owner = "user"
            # A check needs no account, and no network.
            with contextlib.suppress(Exception):
                owner = api.whoami(token=token)["name"]
            repo_id = f"{owner}/{repo_id}"
        is_there = False
        with contextlib.suppress(Exception):
            is_there = api.repo_exists(repo_id, repo_type=repo_type, token=token)
        url = url_of(api, repo_id, repo_type)
        if not is_there:
            _new_repositories.add(repo_id)
            journal.withhold(f"the creation of {url}")
        return module.RepoUrl(url, endpoint=api.endpoint)

    def commit(api: Any, repo_id: str, *_: Any, **options: Any) -> Any:
        url = url_of(api, repo_id, options.get("repo_type"))
        journal.withhold(f"an upload to {url}")
        has_endpoint = "_endpoint" in module.CommitInfo.__dataclass_fields__
        info = module.CommitInfo(
            commit_url=f"{url}/commit/{_COMMIT}",
            commit_message=options.get("commit_message") or "",
            commit_description=options.get("commit_description") or "",
            oid=_COMMIT,
            **({"_endpoint": api.endpoint} if has_endpoint else {}),
        )
        return api.run_as_future(lambda: info) if options.get("run_as_future") else info

    def upload(api: Any, repo_id: str, *_: Any, **options: Any) -> None:
        commit(api, repo_id, **options)

    def change_bucket(api: Any, bucket_id: str, **_: Any) -> None:
        journal.withhold(f"an upload to {url_of(api, bucket_id, 'bucket')}")

    stand_ins: dict[str, Callable[..., Any]] = {
        "create_repo": create_repo,
        "create_commit": commit,
        "upload_folder": commit,
        "upload_large_folder": upload,
        "preupload_lfs_files": upload,
        "batch_bucket_files": change_bucket,
    }
    for name, stand_in in stand_ins.items():
        _replace_method(module, name, stand_in)


def guard_constants(module: ModuleType) -> None:
    """A rerun refuses the connections of hf_xet, so it downloads over plain HTTP."""
    if "rerun" in journal.settings:
        vars(module)["HF_HUB_DISABLE_XET"] = True


def guard_xet(module: ModuleType) -> None:
    """Stops an upload that none of the Hub's replaced functions has started."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        journal.withhold("an upload by hf_xet")
        raise PermissionError("amp_regress does not let a check upload. --write allows it.")

    for owner in module, getattr(module, "XetSession", None):
        for name in dir(owner):
            if name.startswith(("upload_", "new_upload_", "new_range_upload")):
                setattr(owner, name, refuse)


def is_missing_file(path: str) -> bool:
    match = re.search(r"([^/]+/[^/]+)/(resolve|tree)/[^/]+/.", path)
    return match is not None and match[1] in _new_repositories


def answer(path: str) -> object | None:
    """Describes a new repository as empty. Returns None for any other request."""
    match = re.search(r"/api/(?:model|dataset|space)s/([^/]+/[^/]+)/?([^/]*)", path)
    if match is None or match[1] not in _new_repositories:
        return None
    if match[2] in ("", "revision"):
        return {"id": match[1], "sha": _COMMIT, "siblings": []}
    return [] if match[2] in ("tree", "paths-info") else None


def _replace_method(module: ModuleType, name: str, stand_in: Callable[..., Any]) -> None:
    if (original := getattr(module.HfApi, name, None)) is None:
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return stand_in(*args, **kwargs)

    setattr(module.HfApi, name, method)
    # The package's functions are methods of one client, which other modules may have imported.
    for each in list(sys.modules.values()):
        names = vars(each) if type(each) is ModuleType else {}
        if getattr(names.get(name), "__func__", None) is original:
            names[name] = getattr(names[name].__self__, name)
