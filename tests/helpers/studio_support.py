"""A real `relume studio` on a free loopback port, for the tests of the server and of the page."""

import contextlib
import io
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

PATIENCE = 120  # seconds


@dataclass
class Studio:
    address: str
    process: subprocess.Popen
    temporary: Path

    @property
    def port(self):
        return int(self.address.rstrip("/").rpartition(":")[2])

    def files(self):
        return {path for path in self.temporary.rglob("*") if path.is_file()}


@contextlib.contextmanager
def running_studio(temporary, *flags):
    command = [sys.executable, "-m", "relume", "studio", "--no-browser", "--port", "0", *flags]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = next(
                found for line in process.stderr if (found := re.search(r"http\S+", line))
            )
            yield Studio(address[0], process, temporary)
        finally:
            process.terminate()
            log = process.communicate(timeout=PATIENCE)[1]
    assert "Traceback" not in log, log


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def pixels_of(source):
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
        return np.array(image)
