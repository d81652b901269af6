"""Imports torch once, then forks a child to act as ``python ARGUMENTS`` for each line of input."""

import gc
import json
import os
import runpy
import signal
import sys

import torch._dynamo  # noqa: F401  (every optimizer imports it)


def become_python(arguments, cwd, variables, output):
    signal.alarm(300)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(os.path.join(output, name), os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.update(variables)
    if arguments[0] == "-m":
        sys.argv[:], sys.path[0] = arguments[1:], cwd
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.freeze()  # spares each child a collection of all of torch at exit
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        else:
            become_python(*json.loads(line))
            break
