"""A wheel and a git URL install, and run away from the checkout. Dependencies come from this environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_files(folder):
    return {
        path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_runs(source, tmp_path):
    pytest.importorskip("hatchling")
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for file in [ROOT / "pyproject.toml", ROOT / "README.md", ROOT / ".gitignore", *ROOT.glob("LICENSE*")]:
        shutil.copy(file, checkout)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
        for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
            run("git", *identity, *step, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    assert package_files(site / "cake") == package_files(checkout / "src/cake")
    shutil.rmtree(checkout)

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    cuda = json.loads(run(site / "bin/cake", "emit", "matmul", "--json", **outside))["text"]
    assert "wgmma" in cuda and str(site) in cuda and str(ROOT / "src") not in cuda
