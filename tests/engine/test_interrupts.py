"""Ctrl-C at the moments when a process is least ready for it. The command sends it to its own group."""

import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import os, runpy, signal, sys, threading, time

def ctrl_c():
    os.killpg(0, signal.SIGINT)
    time.sleep(0.2)

def on_import(module, action):
    sys.addaudithook(lambda event, details: event == "import" and details[0] == module and action())

def as_numpy_does():
    try:
        ctrl_c()
    except KeyboardInterrupt:
        raise ImportError("could not import module") from None

def in_a_finalizer():
    type("Lock", (), dict(__del__=lambda _: ctrl_c()))()
    time.sleep(60)

def after_each_spawn():
    import loky.backend.fork_exec as module

    def fork_exec(command, *arguments, real=module.fork_exec, **options):
        child = real(command, *arguments, **options)
        if "--process-name" in command:
            time.sleep(0.3)
            ctrl_c()
        return child

    module.fork_exec = fork_exec
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()  # It takes a signal that is blocked here.

{setup}
runpy.run_module("vlmprep", run_name="__main__")
"""

MOMENTS = {
    "while the commands are imported": "on_import('typer', ctrl_c)",
    "in an import that raises another error": "on_import('numpy', as_numpy_does)",
    "in a finalizer": "on_import('numpy', in_a_finalizer)",
    "while a worker starts": "after_each_spawn()",
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_ends_the_command_quietly(moment, sources, tmp_path):
    program = PROGRAM.format(setup=MOMENTS[moment])
    done = subprocess.run(
        [sys.executable, "-c", program, "convert", sources, "-o", tmp_path / "out", "--workers", "2"],
        capture_output=True,
        text=True,
        timeout=120,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert done.returncode == 130, done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    assert "Warning" not in done.stderr
