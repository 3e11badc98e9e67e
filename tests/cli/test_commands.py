import base64
import subprocess
import sys
from pathlib import Path

import pytest

from cake.cli.options import parse_settings, parse_shape

TOYS = Path(__file__).parents[1] / "runtime" / "toys.py"
SCHEDULE = """\
import cake

@cake.schedule(target="sm_90a")
def one(out: cake.Out[cake.f32, "N"]):
    team = cake.role("team", warps=1)
    block = cake.grid(out.shape[0])
    with team, cake.leader():
        out[block] = 1.0
"""


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "mine.py").write_text(text)
        return tmp_path / "mine.py"

    return write


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "cake", "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "check" in done.stdout and "typer" in imported
    assert not imported & {"numpy", "torch", "rich.console", "pydantic", "jinja2", "cake.ir"}


def test_list(cli):
    listed = cli("list", "--json").json
    assert "sm_90a" in next(each for each in listed["schedules"] if each["name"] == "matmul")["targets"]
    assert {"name": "kmeans-assign"} in listed["workloads"]


def test_check_adds_register_counts_to_the_verdict(cli, file):
    done = cli("check", file(SCHEDULE), "--json")
    assert (done.status, done.json["diagnostics"]) == (0, []) and done.json["verdict"] != "error"
    assert done.json["kernels"][0]["registers"] > 0


@pytest.mark.parametrize(
    ("old", "new", "code", "line"),
    [
        ("warps=1)", "warps=1", "E001", 5),
        ("import cake", "import cake, no_such_module", "E002", 1),
        ("import cake", "import cake; raise SystemExit(0)", "E002", 1),
        ("= 1.0", "= undefined", "E002", 8),
        ("= 1.0", "= block + out[0]", "E101", 8),
        ("sm_90a", "sm_1", "E201", 3),
    ],
)
@pytest.mark.parametrize("command", ["check", "emit"])
def test_a_fault_in_the_file_is_a_located_diagnostic(cli, file, command, old, new, code, line):
    path = file(SCHEDULE.replace(old, new))
    done = cli(command, path, "--json")
    (found,) = done.json["diagnostics"]
    assert (done.status, done.json["verdict"]) == (1, "error")
    assert (found["code"], found["file"], found["line"]) == (code, str(path), line)
    done = cli(command, path)
    assert f"mine.py:{line}" in done.out + done.err and "Traceback" not in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "No such file"),
        (["matmull"], "did you mean matmul?"),
        (["notes.txt"], "is not `file.py`"),
        ([f"{TOYS}:nope"], "has no schedule `nope`"),
        (["matmul", "--target", "sm_1"], "unknown target 'sm_1'"),
        (["matmul", "--shape", "Z=1"], "no dimension Z"),
        (["matmul", "--shape", "M=big"], "M must be a number"),
        (["matmul", "--shape", "M=-4"], "M must be a whole number"),
        (["matmul", "--shape", "M=1.5"], "M must be a whole number"),
        (["matmul", "--shape", "4096"], "written like"),
        (["matmul", "--set", "z=1"], "no parameter `z`"),
        (["matmul", "--dtype", "a=i8"], "`a` must be"),
        (["matmul", "--nonsense"], "--nonsense"),
    ],
)
def test_wrong_usage_is_one_message_and_status_2(cli, arguments, message):
    done = cli("check", *arguments, "--json")
    assert done.status == 2 and message in done.json["error"] and message in done.err


def test_a_file_with_several_schedules_needs_a_name(cli, file):
    path = file(SCHEDULE + SCHEDULE.replace("one", "two"))
    assert "one, two" in cli("emit", path, "--json").json["error"]
    assert cli("emit", f"{path}:two", "--json").json["name"] == "two"


def test_a_file_may_only_set_a_library_schedules_parameters(cli, file):
    path = file("from cake.kernels.gemm.hopper import matmul, matmul_nt\nbest = matmul.with_parameters(stages=3)")
    assert "parameter stages = 3" in cli("emit", path, "--format", "ir").out


def test_what_a_file_prints_stays_out_of_the_output(cli, file):
    path = file(SCHEDULE + "        print('tracing')\nimport os; os.write(1, b'loading')")
    done = cli("check", path, "--json")
    assert done.json["diagnostics"] == [] and "loading" in done.err and "tracing" in done.err
    assert cli("emit", path).out.startswith("// one for sm_90a")


@pytest.mark.parametrize(
    ("form", "text"), [("ir", "program axpy"), ("cuda", "__global__"), ("ptx", ".entry"), ("sass", "EXIT")]
)
def test_emit_text(cli, form, text):
    assert text in cli("emit", f"{TOYS}:axpy", "--format", form).out


def test_emit_a_cubin(cli, tmp_path):
    assert cli("emit", f"{TOYS}:axpy", "-o", tmp_path / "axpy.cubin").status == 0
    encoded = cli("emit", f"{TOYS}:axpy", "--format", "cubin", "--json").json["base64"]
    assert (tmp_path / "axpy.cubin").read_bytes() == base64.b64decode(encoded)


def test_emit_never_overwrites_its_source(cli, file):
    path = file(SCHEDULE)
    assert cli("emit", path, "-o", path).status == 2 and path.read_text() == SCHEDULE


def test_an_ir_file_stands_for_its_schedule(cli, tmp_path):
    path = tmp_path / "rows.json"
    cli("emit", f"{TOYS}:copy_rows", "-o", path)
    assert cli("emit", path, "--shape", "M=7").out == cli("emit", f"{TOYS}:copy_rows").out
    assert "traced for N=64" in cli("emit", path, "--shape", "N=128").err


def test_option_values():
    assert parse_shape(["M=4, N=8", "scale=0.5"]) == {"M": 4, "N": 8, "scale": 0.5}
    assert parse_settings("tile=(64, 128),fast=true,metric=l2") == {"tile": (64, 128), "fast": True, "metric": "l2"}
