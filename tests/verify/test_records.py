"""The records are whole, and one that a test adds is all that the commands and the lab need."""

import inspect
from dataclasses import dataclass

import pytest
import torch

import rtkernels
from rtkernels import lab
from rtkernels.cli import main
from rtkernels.runtime import route
from rtkernels.tune import rows
from rtkernels.tune.timing import Contest
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Kernels, Record
from rtkernels.verify.records import functions, record_of, records


def test_every_public_operator_has_a_record_with_an_example_and_a_quick_case():
    public = {name: record for name, record in functions().items() if not name.startswith("_")}
    assert set(public) == {name for name in rtkernels.__all__ if name.islower() and name != "backend"}
    for function, record in public.items():
        assert function in [case.call().function for case in record.examples]
        assert function in [case.call().function for case in record.cases if case.quick]
        named = {*record.functions[function], *record.gradient_flags}.union(*record.gradient_flags.values())
        assert named <= set(inspect.signature(getattr(rtkernels, function)).parameters)


def test_an_unknown_operator_is_an_error():
    with pytest.raises(ValueError, match="no record of an operator 'toy'"):
        record_of("toy")


@dataclass(frozen=True, kw_only=True)
class Scaling(Case):
    varying = ("rows",)

    rows: int = 40

    def build(self, random):
        x, by = torch.randn(2, self.rows, generator=random)
        return record_of("toy").call("toy", x, by=by)


@pytest.fixture
def toy(monkeypatch):
    """Adds an operator, whose kernel gives `by` a wrong gradient from row `wrong_from` on."""

    def add(wrong_from):
        def toy(x, bias=None, *, by):
            if route.current.route != "reference":
                by = by + (by - by.detach()) * (torch.arange(len(by)) >= wrong_from)
            return x * by

        def contest(_, call, training):
            return Contest({"rtkernels": call.runner(training)})

        workloads = {"toy-rows": Scaling().call}
        record = Record(
            name="toy",
            functions={"toy": ("x", "bias", "by")},
            cases=[Scaling(quick=True)],
            examples=[Scaling()],
            workloads=workloads,
            suite="toys",
            rows=lambda device: rows.each_pass(workloads, contest, device),
            kernels=Kernels(package="toy", passes=(), files="toy.cu"),
        )
        monkeypatch.setattr(rtkernels, "toy", toy, raising=False)
        monkeypatch.setitem(records(), "toy", record)

    return add


def test_an_added_record_is_checked_and_timed(toy, capsys):
    toy(wrong_from=99)
    assert main(["check", "cpu"]) == main(["bench", "toys", "--device", "cpu", "--seconds", "0"]) == 0
    printed = capsys.readouterr().out
    assert f"{'toy':<31} agrees" in printed and "toy-rows forward+backward" in printed
    assert [row.workload for row in lab.bench(rtkernels.toy, device="cpu", seconds=0).rows] == [
        "toy-rows"
    ] * 2


def test_a_keywords_wrong_gradient_is_named_on_the_smallest_case(toy):
    toy(wrong_from=6)
    failure = lab.check(rtkernels.toy).failure
    assert failure.message.startswith("the gradient of by is") and failure.case.rows == 7
