import dataclasses

import numpy as np
import pytest

from cake import Out, Tensor, f32
from cake.dispatch import catalog
from cake.evolve.contracts import audit, find_contract, read_seed
from cake.evolve.evaluate.cases import make_case
from cake.evolve.modules import imported_modules


@pytest.mark.parametrize("name", catalog.workloads())
def test_h13_a_kernel_that_does_nothing_fails_every_library_contract(name):
    workload = find_contract(name).workload
    audit(workload)
    case = make_case(workload, next(iter(workload.inputs)), workload.small_shapes[0], seed=0)
    zeros = {
        name: np.zeros(workload.extents(name, case.shape), workload.dtype(name).storage) for name in workload.written
    }
    assert case.error(zeros) > workload.tolerance
    assert workload.seed is None or read_seed(workload.seed)[0].entry


def test_a_library_contract_travels_without_the_library():
    assert not [name for name in imported_modules(find_contract("kmeans-assign").source) if "kernels" in name]


def test_h13_an_absolute_tolerance_that_zeros_meet_is_refused(setup):
    def absolute(inputs, expected, found):
        return abs(found["out"] - expected["out"]).max()

    with pytest.raises(ValueError, match="writes zeros or nothing"):
        audit(dataclasses.replace(setup.contract.workload, error=absolute, tolerance=100.0))


def test_a_result_that_is_zero_by_chance_leaves_the_audit_to_the_next_inputs(setup):
    workload = setup.contract.workload
    first = next(iter(workload.inputs.values()))
    inputs = {"zeros": lambda draw: {name: 0 * array for name, array in first(draw).items()}, **workload.inputs}
    audit(dataclasses.replace(workload, inputs=inputs))
    with pytest.raises(ValueError, match="writes zeros or nothing"):
        audit(dataclasses.replace(workload, inputs={"zeros": inputs["zeros"]}))


def test_a_tolerance_below_the_outputs_rounding_is_refused(setup):
    with pytest.raises(ValueError, match="nothing can meet"):
        audit(dataclasses.replace(setup.contract.workload, reference=lambda x: x / 3, tolerance=1e-12))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"shape": {}}, "no value in `shape`"),
        ({"small": [{"Q": 1}]}, "which `shape` lacks"),
        ({"arguments": {"x": Tensor[f32, "N"]}}, "no `Out"),
        ({"arguments": {"x": float, "out": Out[f32, "N"]}}, "one type"),
        ({"target": "sm_1"}, "unknown target"),
        ({"inputs": {"short": lambda draw: {"x": draw.normal(3)}}}, r"`x` is \(3,\), not \(300,\)"),
        ({"inputs": {"typo": lambda draw: {"x": draw.normal(draw.M)}}}, "no dimension M"),
        ({"reference": lambda x: x[:2]}, "returns shapes"),
    ],
)
def test_a_faulty_contract_says_what_is_wrong(setup, changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        audit(dataclasses.replace(setup.contract.workload, **changes))


def test_h14_labels_from_lower_precision_fail_kmeans():
    workload = find_contract("kmeans-assign").workload
    case = make_case(workload, "crowded", workload.small_shapes[0], seed=0)
    x, centroids = (array.astype(np.float32) for array in case.inputs.values())
    scores = x @ centroids.mT - (centroids**2).sum(-1)[:, None] / 2
    assert case.error({"labels": scores.argmax(-1)}) <= workload.tolerance
    assert case.error({"labels": scores.astype(np.float16).argmax(-1)}) > workload.tolerance


def test_h15_the_later_of_two_equal_centroids_fails_kmeans():
    workload = find_contract("kmeans-assign").workload
    case = make_case(workload, "duplicated", workload.small_shapes[0], seed=0)
    x, centroids = workload.widen(case.inputs).values()
    last = centroids.shape[1] - 1 - workload.reference(x, centroids[:, ::-1])
    assert case.error({"labels": last}) == np.inf
