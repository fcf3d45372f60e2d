"""A compiled stage, loaded, with the types of what `templates/emulation/library.cpp` exports."""

import _ctypes
import ctypes
import shutil
import tempfile
import weakref
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from bapipe_hls._errors import RunError

Observer = ctypes.CFUNCTYPE(None, c_int)
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "bapipe_run": (c_int, [*[c_void_p] * 3, *[c_int] * 3, c_void_p]),
    "bapipe_receive": (c_int, [*[c_void_p] * 3, *[c_int] * 4]),
    "bapipe_new_stream": (c_void_p, [c_int, c_int]),
    "bapipe_stream_state": (None, [c_void_p, c_void_p]),
    "bapipe_close_stream": (None, [c_void_p]),
    "bapipe_free_stream": (None, [c_void_p]),
    "bapipe_cycle": (c_int64, []),
    "bapipe_take_violations": (c_char_p, []),
    "bapipe_observe": (None, [Observer]),
    "bapipe_peek": (c_int, [c_char_p, c_size_t, c_size_t, c_void_p]),
}


def load_library(path: Path) -> ctypes.CDLL:
    """A kernel's memories are statics, so each call loads a copy of its own."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        try:
            library = ctypes.CDLL(shutil.copy(path, folder))
        except OSError as error:
            raise RunError(
                f"Cannot load {path} ({error}). Set BAPIPE_CACHE to a folder that has room, on a "
                "file system that allows programs to run."
            ) from None
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    for name, (result, arguments) in _SIGNATURES.items():
        if function := getattr(library, name, None):
            function.restype, function.argtypes = result, arguments
    return library
