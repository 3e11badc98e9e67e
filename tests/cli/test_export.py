import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from cake.dispatch.loading import run_file
from cake.dispatch.table import Family, Route, Rule, Table
from cake.export import vectors
from cake.export.bundle import of_family
from cake.export.write import render, write
from cake.kernels.kmeans import assign
from cake.runtime.compiler import find_tool

TOYS = Path(__file__).parents[1] / "runtime" / "toys.py"
NVCC = find_tool("nvcc")
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="needs nvcc: pip install '.[nvcc]'")


def make(folder, *targets):
    done = subprocess.run(["make", "-s", "-j2", f"NVCC={NVCC}", *targets], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def family(tmp_path):
    domain, routes = {"N": (1, 1 << 20)}, [Route("axpy", {"warps": warps}) for warps in (1, 8, 4)]
    rules = (Rule({"N": (1, 99)}, routes[0]), Rule({"N": (100, 1 << 20)}, routes[1]))
    Table("axpy", domain, rules, routes[2]).save(tmp_path / "table.json")
    return Family("axpy", {"axpy": run_file(TOYS).axpy}, routes, routes[2], domain, table_path=tmp_path / "table.json")


def test_the_dispatcher_is_tested_against_the_tables_own_choices(family):
    bundle = of_family(family, [{}])
    probes = list(vectors.probes(bundle))
    assert {1, 99, 100} <= {shape["N"] for shape, _ in probes}
    assert all(bundle.variants[chosen].title == str(family.route(shape)) for shape, chosen in probes)


@needs_nvcc
def test_a_family_builds_and_its_dispatcher_agrees(family, tmp_path):
    family = replace(family, admits=lambda route, shape: max(shape["N"] // 8, 2) % 2 == 0 or shape["N"] in (99, 3))
    bundle = of_family(family, [{}])
    assert all(bundle.variants[chosen].title == str(family.route(shape)) for shape, chosen in vectors.probes(bundle))
    write(render(bundle), tmp_path / "out")
    make(tmp_path / "out", "build/test")
    done = subprocess.run(["build/test", "--no-gpu"], cwd=tmp_path / "out", capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("dispatcher: 0 of")


@pytest.mark.exhaustive
@needs_nvcc
def test_a_library_program_builds_and_stands_alone(cli, tmp_path):
    done = cli("export", f"{assign.__file__}:assign", "--shape", "D=64", "--shape", "D=40", "-o", tmp_path, "--json")
    assert done.status == 0 and [each["static"] for each in done.json["variants"]] == [{"D": 64}, {"D": 40}]
    assert not any(b".py" in (tmp_path / name).read_bytes() for name in done.json["files"] if not name.endswith(".bin"))
    make(tmp_path, "build/bench")
    assert (tmp_path / "build/libkmeans_assign.a").exists()


LARGE = """
import cake
from cake import Out, Tensor, f32

@cake.schedule(target="sm_90a", static=["N"], example={"N": 1 << 26})
def copy(x: Tensor[f32, "N"], out: Out[f32, "N"]):
    block = cake.grid(x.shape[0] // 32)
    with cake.role("team", 1):
        out[32 * block + cake.lane()] = x[32 * block + cake.lane()]
"""


def test_static_dimensions_that_would_take_hours_are_not_simulated(cli, tmp_path):
    (tmp_path / "large.py").write_text(LARGE)
    done = cli("export", tmp_path / "large.py", "--shape", "N=64", "--shape", f"N={1 << 26}", "-o", tmp_path / "out")
    assert done.status == 0 and done.out.count("too large to simulate") == 1
    assert [path.name for path in tmp_path.glob("out/tests/*.bin")] == ["expected0.bin"]
    assert "expected1.bin" not in (tmp_path / "out/tests/test.cu").read_text()


ODD_NAMES = """
import cake
from cake import Out, Strided, Tensor, f32, i32

@cake.schedule(target="sm_100a", example={"EOF": 4, "N": 32})
def odd(linux: Strided[Tensor[f32, "EOF", "N"]], NULL: Strided[Out[f32, "EOF", "N"]], errno: f32, N: f32, EDOM: i32):
    row = cake.grid(linux.shape[0])
    with cake.role("team", 1):
        for col in cake.range(cake.lane(), linux.shape[1], 32):
            NULL[row, col] = linux[row, col] * errno + N + EDOM.to(f32)
"""
CALLER = """
#include "src/variant0.cu"
int main() {
  float matrix[4][64];
  odd_arguments a = {matrix, &matrix[0][32], 4, 32};
  a.linux_stride0 = a.NULL_stride0 = 64;
  for (void* out : {&matrix[0][32], &matrix[0][31], &matrix[1][0], &matrix[0][0], (float*)nullptr})
    a.NULL_ = out, std::printf("%d", odd_detail::takes_memory(a));
}
"""


@needs_nvcc
@pytest.mark.exhaustive
def test_any_names_compile_and_overlapping_or_null_tensors_are_refused(cli, tmp_path):
    (tmp_path / "odd.py").write_text(ODD_NAMES)
    folder = tmp_path / "out"
    assert cli("export", tmp_path / "odd.py", "-o", folder).status == 0
    (folder / "tests/test.cu").write_text(CALLER.replace("src/", "../src/"))
    assert make(folder, "test") == "10000"


def test_admits_that_cannot_be_followed_is_refused(family):
    with pytest.raises(ValueError, match="`admits` cannot be exported"):
        render(of_family(replace(family, admits=lambda route, shape: shape["N"].bit_length() < 30), [{}]))


def test_a_folder_with_files_is_left_alone(cli, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    done = cli("export", f"{TOYS}:axpy", "-o", tmp_path)
    assert done.status == 2 and "--force" in done.err and (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.gpu
@needs_nvcc
@pytest.mark.parametrize("name", ["kmeans-assign", "matmul", "knn", "linear", "attention", "fused-moe"])
def test_an_export_passes_its_own_test_on_a_gpu(cli, tmp_path, name):
    small_enough_to_check = ["--shape", "H=256,HB=2,F=128,FB=1,F2=256,F2B=2,E=8,R=2"] if name == "fused-moe" else []
    assert cli("export", name, *small_enough_to_check, "-o", tmp_path).status == 0
    assert "_launch: 0 of" in make(tmp_path, "test")
