"""Every patch of PyTorch goes through one registry, which does not skip a target silently."""

import sys
import threading
import types

import pytest
import torch

import amp_regress
from amp_regress._script import check  # noqa: F401  With it, every module has registered its own.
from amp_regress._torch.patches import Target, registry


def test_this_pytorch_has_every_target():
    found = [name for name, target in registry.items() if target.find()]
    assert "torch.amp.GradScaler.scale" in found


def test_a_missing_target_is_named_with_the_version():
    target = Target("torch.nn.no_such_thing")
    with pytest.raises(amp_regress.UnsupportedError) as error, target.wrapped(print):
        pass
    assert "torch.nn.no_such_thing" in str(error.value)
    assert torch.__version__ in str(error.value)
    target.since = "99.0"
    assert target.find() is None


def test_wrappers_nest_keep_to_their_thread_and_end_in_any_order():
    target, original = Target("torch.sign"), torch.sign
    first = target.wrapped(lambda sign, x: sign(x) + 1)
    second = target.wrapped(lambda sign, x: sign(x) * 10)
    first.__enter__(), second.__enter__()
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(torch.sign(torch.ones(()))))
    thread.start(), thread.join()
    assert (torch.sign(torch.ones(())), *elsewhere) == (20, 1)
    first.__exit__(None, None, None)
    assert torch.sign(torch.ones(())) == 10
    second.__exit__(None, None, None)
    assert torch.sign is original


def test_another_package_is_patched_once_it_has_imported_the_module(tmp_path, monkeypatch):
    """A launcher imports PyTorch, and so starts a check, halfway through its own import."""
    (tmp_path / "loader.py").write_text("class Loader:\n    def size(self): return 1\n")
    launcher = types.ModuleType("launcher_under_test")
    launcher.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, launcher.__name__, launcher)
    with Target("launcher_under_test.loader.Loader.size").wrapped(lambda size, x: size(x) + 1):
        assert "launcher_under_test.loader" not in sys.modules
        from launcher_under_test.loader import Loader

        assert Loader().size() == 2
    assert Loader().size() == 1
    del sys.modules["launcher_under_test.loader"]
