"""Threads that unpickle at once import as one thread would."""

import pickle
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from mesh_server.transport import codec
from mesh_server.transport.codec import unpickling

_PAUSE = "import gates; gates.entered.set(); assert gates.released.wait(60)\n"
_LAYOUTS = {
    "the package imports both": {
        "__init__": _PAUSE + "from .first import First\nfrom .second import Second",
        "first": "class First: pass",
        "second": "class Second: pass",
    },
    "they import each other": {
        "__init__": "",
        "first": _PAUSE + "class First: pass\nfrom .second import Second",
        "second": "import gates; gates.released.set()\n"
        "from .first import First\nclass Second: pass",
    },
}


class _AnnouncingLock:
    """Lets the paused import go on once another thread has to wait for it."""

    def __init__(self, released):
        self._lock, self._released = threading.RLock(), released

    def __enter__(self):
        if not self._lock.acquire(blocking=False):
            self._released.set()
            self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


def _forget_package():
    for name in ("plugins", "plugins.first", "plugins.second"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("sent", ["class", "module"])
@pytest.mark.parametrize("layout", _LAYOUTS)
def test_two_threads_enter_one_package_at_different_modules(tmp_path, monkeypatch, layout, sent):
    (tmp_path / "plugins").mkdir()
    for name, source in _LAYOUTS[layout].items():
        (tmp_path / "plugins" / f"{name}.py").write_text(source)
    gates = types.SimpleNamespace(entered=threading.Event(), released=threading.Event())
    monkeypatch.setitem(sys.modules, "gates", gates)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(unpickling, "lock", _AnnouncingLock(gates.released))
    gates.released.set()
    modules = __import__("plugins.first").first, sys.modules["plugins.second"]
    values = modules if sent == "module" else (modules[0].First, modules[1].Second)
    first, second = (codec.encode(value)[0] for value in values)
    _forget_package()
    gates.entered.clear()
    gates.released.clear()
    try:
        with ThreadPoolExecutor(2) as pool:
            paused = pool.submit(codec.decode, first, None)
            assert gates.entered.wait(60)
            assert codec.decode(pickle.dumps(ThreadPoolExecutor), None) is ThreadPoolExecutor
            assert not gates.released.is_set(), "a module that is already there had to wait"
            results = pool.submit(codec.decode, second, None).result(), paused.result()
        assert [each.__name__ for each in results] == [each.__name__ for each in values[::-1]]
    finally:
        _forget_package()
