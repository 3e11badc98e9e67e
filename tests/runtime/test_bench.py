"""`cake bench` and its lists of shapes. The fake driver says that every call takes 250 us."""

import numpy as np
import pytest

import cake
from cake.runtime import timing
from cake.runtime.samples import sample_arguments
from cake.shapes import read_shapes


@pytest.fixture
def csv(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "shapes.csv").write_bytes(text.encode(encoding))
        return tmp_path / "shapes.csv"

    return write


@pytest.fixture
def bench(fake, cli, monkeypatch):
    monkeypatch.setattr(timing, "_benches", {})
    monkeypatch.setattr(timing, "torch_has_gpu", lambda: False)
    return lambda *arguments: cli("bench", *arguments, "--repeats", 1)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("M,N,dtype,peer_us\n65536,8,bf16,12.5\n", "utf-8"),
        ("Größen;;\r\n\r\nnote; n ;m;DType;Peer us\r\nx;8,0;65.536;BFloat16;12,5\r\n;;;;\r\n", "cp1252"),
        ('sep=,\nM,N,dtype,baseline_us\n"65,536",8.0,torch.bfloat16,12.50\n# end', "utf-8-sig"),
        ("M\tN\tdtype\tpeer_us\r65\u00a0536\t8\tbf16\t12.5", "utf-16"),
    ],
)
def test_a_spreadsheets_file_reads_like_a_clean_one(csv, text, encoding):
    (row,) = read_shapes(csv(text, encoding), ["M", "N", "K"])
    assert (row.shape, row.dtype, row.baseline_us) == ({"M": 65536, "N": 8}, cake.bf16, 12.5)


def test_letter_case_tells_two_dimensions_apart(csv):
    assert read_shapes(csv("k,K\n1,2"), ["K", "k"])[0].shape == {"K": 2, "k": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\nM,N\n1,2\n1,many", r"shapes.csv:5: N must be a whole number"),
        ("M,N\n1", r":2: N must be"),
        ("M,N\n-1,2", r":2: M must be"),
        ("M,N\n1.5,2", r":2: M must be"),
        ("M,N\n1.05E+06,2", r":2: M must be"),
        ("M;N\n128.000;2", r":2: .*128 or 128000"),
        ("M,N\n65,536,2", r":2: there are 3 cells"),
        ("M,dtype\n1,complex", r":2: complex is not a supported"),
        ("M,M\n1,2", r":1: two columns"),
        ("rows,cols\n1,2", "no header.*M, N"),
        ("M,N\n", "no shapes"),
    ],
)
def test_a_bad_row_is_named_by_its_line(csv, text, message):
    with pytest.raises(ValueError, match=message):
        read_shapes(csv(text), ["M", "N"])


def test_one_shape(bench, fake, toys):
    done = bench(f"{toys.__file__}:axpy", "--shape", "N=1024", "--set", "warps=8", "--json")
    assert (done.status, round(done.json["time_us"]), done.json["card"], done.json["method"]) == (
        0,
        250,
        "Fake GPU",
        "events",
    )
    assert {launch.grid for launch in fake.launches if launch.name == "cake_axpy"} == {(4, 1, 1)}


def test_a_list_gives_a_table_a_mean_and_a_plot(bench, toys, csv, tmp_path):
    shapes = csv("N,dtype,peer_us\n10,f32,500\n20,f16,2000")
    done = bench(f"{toys.__file__}:axpy", "--shapes", shapes, "--plot", tmp_path / "plot.svg")
    assert done.status == 0 and "N=20" in done.out and "4.00x" in done.out
    assert "baseline" in (tmp_path / "plot.svg").read_text()


def test_a_refused_row_stays_and_spoils_the_mean(bench, toys, csv):
    done = bench(f"{toys.__file__}:axpy", "--shapes", csv("N,dtype\n10,f32\n20,f64"), "--json")
    assert (done.status, done.json["time_us"]) == (1, None)
    assert [(row["line"], row["gpu_us"], bool(row["error"])) for row in done.json["rows"]] == [
        (2, 250, False),
        (3, None, True),
    ]


def test_sample_inputs_are_random_to_their_end(fake, toys):
    x, y, _, _ = sample_arguments(toys.axpy.trace({"N": 2_500_000}))
    assert x.numpy()[-10_000:].std() == pytest.approx(1, abs=0.05) and not np.array_equal(x.numpy(), y.numpy())


def test_without_a_driver_there_is_one_clear_message(use_driver, cli):
    def missing():
        raise OSError

    use_driver(missing)
    assert cli("bench", "matmul") == (1, "", "cake: no NVIDIA driver was found (libcuda.so.1 is missing)\n")
