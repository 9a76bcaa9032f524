"""The `relume` command. Exit status: 0 on success, 2 for bad input, 1 otherwise."""

import gc
import io
import os
import signal
import sys

from cyclopts import App, CycloptsError, Parameter

from relume.cli import diagnostics, models, render, studio, training
from relume.cli.console import say, show_warnings
from relume.errors import RelumeError
from relume.system import package_version

app = App(
    name="relume",
    help="Give game frames and renders richer light and materials.",
    version=lambda: package_version("relume") or "unknown",
    default_parameter=Parameter(negative=(), show_default=True),
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)
app.command(render.render, sort_key=0)
app.command(render.upscale, sort_key=0)
app.command(studio.studio, sort_key=0)
app.command(models.inspect, sort_key=1)
app.command(models.convert, sort_key=2)
app.command(diagnostics.bench, sort_key=3)
app.command(diagnostics.doctor, sort_key=3)
app.command(training.pairs, sort_key=4)
app.command(training.teach, sort_key=5)
app.command(training.train, sort_key=5)
app.command(training.eval, sort_key=6)


def main() -> int:
    gc.freeze()  # searching the imports for garbage takes a tenth of a small picture's time
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files are removed
    show_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's encoding lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(render.with_layout(sys.argv[1:]), exit_on_error=False, print_error=False)
        print(end="", flush=True)
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit
        return 1
    except CycloptsError as error:
        command = " ".join(["relume", *(error.command_chain or ())])
        say(f"relume: error: {error} See `{command} --help`.")
        return 2
    except RelumeError as error:
        say(f"relume: error: {error}")
        return 2
    except KeyboardInterrupt:
        say("relume: interrupted.")
        return 1
    return 0
