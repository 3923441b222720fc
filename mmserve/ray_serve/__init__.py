"""Many machines, on Ray Serve. A config file's `import_path` is `mmserve.ray_serve:build`."""

from mmserve.ray_serve.deployment import build

__all__ = ["build"]
