"""``run`` against plain Python, which is the reference. Nothing here imports torch."""

import signal
import subprocess
import sys
import zipfile

import pytest

from tests.cli.conftest import environment

RUN = ("-m", "apex_compat", "run")

#: Makes a script one that has to be rewritten, without changing what it does.
OLD_IDIOM = "if False: x[:1].view(-1)\n"

INTROSPECT = """
import atexit, sys, __main__, sibling
print(sys.argv, sys.path[0], len(sys.path), __name__, __file__, __package__, input())
print(__spec__ and __spec__.name, vars(__main__) is globals(), type(__builtins__), __doc__)
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
"""

ENDINGS = {
    "introspection": INTROSPECT,
    "status": "raise SystemExit(7)",
    "message": "import sys; sys.exit('no data')",
    "traceback": "import sibling\ntry: sibling.fail()\nexcept Exception: raise KeyError(2)",
    "syntax error": "def (:",
    "interrupt": "raise KeyboardInterrupt",
    "hook": "import sys\nsys.excepthook = lambda t, e, tb: print(tb.tb_lineno, tb.tb_next)\n1 / 0",
    "thread": "import threading; threading.Timer(0.05, lambda: print(__name__)).start()",
}


def outcome(result):
    errors = [line for line in result.stderr.splitlines() if not line.startswith("apex_compat: ")]
    return result.returncode, result.stdout, errors


@pytest.mark.parametrize("code", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.slow
def test_a_script_behaves_as_under_python_and_so_does_a_childs(python, write, code):
    write("src/sibling.py", "def fail(): raise ValueError(1)")
    write("src/train.py", OLD_IDIOM + code)
    program = ("src/train.py", "--bf16", "-m", "--", "a b", "--help")
    expected = outcome(python(*program, input="typed"))
    assert outcome(python(*RUN, *program, input="typed")) == expected
    assert outcome(python(*RUN, sys.executable, *program, input="typed")) == expected


@pytest.mark.parametrize("target", ["package", "package.tool"])
def test_a_module_behaves_as_under_python(python, write, target):
    write("sibling.py", "")
    for name in ("__main__", "tool"):
        write(f"package/{name}.py", INTROSPECT)
    expected = outcome(python("-m", target, "--report", input="typed"))
    assert outcome(python(*RUN, "-m", target, "--report", input="typed")) == expected


def test_pythons_own_options_are_passed_to_it(python, write):
    write(
        "train.py", "import apex, sys; print(apex.__name__, sys.warnoptions, sys.argv, __debug__)"
    )
    result = python(*RUN, "--bf16", "-uO", "-W", "ignore", "train.py", "-u")
    assert result.stdout == "apex_compat ['ignore'] ['train.py', '-u'] False\n"


def test_an_archive_runs(python, tmp_path):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", "import apex; print(apex.__name__)")
    assert python(*RUN, "app.zip").stdout == "apex_compat\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_script(write, number):
    script = write(
        "wait.py",
        """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(flush=True)
        for _ in range(600):  # a signal that comes just before a sleep does not cut it short
            time.sleep(0.1)
        """,
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *RUN, script], env=environment(), **pipes) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == -number


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "missing.py': no such file"),
        (["--bf17", "a.py"], "--bf17"),
        (["-m", "missing.module"], "no module named missing.module"),
        (["--report", "missing/r.html", "a.py"], "its folder is missing"),
        (["a.sh"], "run bash a.sh"),
    ],
)
def test_a_bad_command_line_says_what_is_wrong(python, write, arguments, message):
    write("a.py", "print('ran')")
    result = python(*RUN, *arguments)
    assert result.returncode
    assert not result.stdout
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_report_does_not_take_the_script_for_its_file(python, write):
    script = write("a.py", "import sys; print(sys.argv, 'torch' in sys.modules)")
    result = python(*RUN, "--report", "a.py", "data.html")
    assert result.stdout == "['a.py', 'data.html'] False\n"
    assert "amp was never enabled" in result.stderr
    assert script.read_text().startswith("import sys")


OLD_SCRIPT = """
import collections, multiprocessing, subprocess, sys
import apex

def work(name):
    if False: x.cuda(async=True)
    print(name, apex.__name__, collections.Mapping.__name__, flush=True)

if __name__ == "__main__":
    work(sys.argv[1])
    if sys.argv[1] == "parent":
        for method in ("spawn", "forkserver", "fork"):
            child = multiprocessing.get_context(method).Process(target=work, args=[method])
            child.start()
            child.join()
        subprocess.run([sys.executable, __file__, "script"])
        subprocess.run([sys.executable, "-m", "old", "module"])
"""


def test_children_inherit_everything_and_each_notice_comes_once(python, write, tmp_path_factory):
    write("old.py", OLD_SCRIPT)
    # A short path, since the fork server's socket goes there and its address has 107 bytes at most.
    temporary = tmp_path_factory.mktemp("tmp")
    result = python(*RUN, "old.py", "parent", TMPDIR=str(temporary))
    names = ["parent", "spawn", "forkserver", "fork", "script", "module"]
    assert result.stdout.splitlines() == [f"{name} apex_compat Mapping" for name in names]
    first, second = result.stderr.splitlines()
    assert "old.py:5: async= is read as non_blocking=" in first
    assert "old.py:6: restored collections.Mapping" in second
    assert not list(temporary.iterdir())


def test_another_sitecustomize_still_runs_in_children(python, write, tmp_path):
    write("site/sitecustomize.py", "MINE = True")
    code = "import apex, sitecustomize; print(sitecustomize.MINE)"
    result = python(*RUN, sys.executable, "-c", code, PYTHONPATH=str(tmp_path / "site"))
    assert result.stdout == "True\n"


def test_a_scripts_own_install_neither_drops_our_options_nor_undoes_them(python, write):
    write(
        "a.py",
        """
        import os, apex_compat
        with apex_compat.install():
            print(os.environ["APEX_COMPAT_BF16"])
        import apex
        print(apex.__name__)
        """,
    )
    assert python(*RUN, "--bf16", "a.py").stdout == "1\napex_compat\n"


def test_no_restore_keeps_only_the_alias(python, write):
    write("a.py", "import apex, collections; print(hasattr(collections, 'Mapping')); import b")
    write("b.py", "if False: x.cuda(async=True)")
    result = python(*RUN, "--no-restore", "a.py")
    assert result.stdout == "False\n"
    assert "SyntaxError" in result.stderr


def test_rewritten_code_never_mixes_with_pythons_bytecode_cache(python, write):
    write("a.py", "import b")
    write(
        "b.py",
        """
        class T:
            def __getitem__(self, index): return self
            def view(self, size): print("view")
            def reshape(self, size): print("reshape")
        T()[:1].view(-1)
        """,
    )
    order = [RUN, (), RUN, ()]
    printed = [python(*how, "a.py", PYTHONDONTWRITEBYTECODE="").stdout.strip() for how in order]
    assert printed == ["reshape", "view", "reshape", "view"]


PARSER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument({!r}, type=int, default=-1)
print(parser.parse_args().local_rank)
"""


@pytest.mark.parametrize("flag", ["--local_rank", "--local-rank"])
def test_the_launchers_rank_reaches_a_parser_of_either_age(python, write, flag):
    write("a.py", "import options")
    write("options.py", PARSER.format(flag))
    assert python(*RUN, "a.py", "--local-rank=3").stdout == "3\n"
    assert python("-m", "apex_compat", "--local-rank=2", "run", "a.py").stdout == "2\n"
    assert python(*RUN, "a.py").stdout == "-1\n"


def test_the_rank_also_reaches_hand_parsing_and_comes_from_torchrun(python, write):
    write("by_hand.py", "import sys; print(sys.argv[1].removeprefix('--local_rank='))")
    write("a.py", PARSER.format("--local_rank"))
    assert python(*RUN, "by_hand.py", "--local-rank=3").stdout == "3\n"
    assert python(*RUN, "a.py", LOCAL_RANK="1", TORCHELASTIC_RUN_ID="none").stdout == "1\n"
