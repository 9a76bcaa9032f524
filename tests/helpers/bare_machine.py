"""Importing this hides what a bare GPU machine lacks: our compiled modules, and most libraries."""

import sys

_MISSING = ["av", "cyclopts", "drjit", "imagecodecs", "mitsuba", "OpenEXR", "OpenImageIO", "pefile"]
_MISSING += ["pillow_heif", "PyOpenColorIO", "pydantic", "pyoidn", "trimesh"]


class _NoCompiledModules:
    @staticmethod
    def find_spec(name, path, target=None):
        last = name.rpartition(".")[2]
        if name.startswith("relume.") and last.startswith("_") and not last.startswith("__"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


sys.modules.update(dict.fromkeys(_MISSING))
sys.meta_path.insert(0, _NoCompiledModules)
