"""A result of hundreds of cases, as the terminal folds it."""

import io

import report_samples as samples
from rich.console import Console

import pplreg
from pplreg.report import terminal


def generated(case, number):
    return case.model_copy(update={"family": f"family{number % 30}", "random_weights": True})


def suite(failing=0):
    real = [samples.identical(f"real-{n}").model_copy(update={"random_weights": None}) for n in range(15)]
    wrong, same = samples.regressed(), samples.identical()
    zoo = [
        generated((wrong if n < failing else same).model_copy(update={"id": f"zoo-{n}"}), n)
        for n in range(380)
    ]
    return samples.with_cases(*real, *zoo, *(samples.skipped(f"gpu-{n}") for n in range(20)))


def test_a_pass_fits_40_lines_and_accounts_for_every_case():
    lines = pplreg.render(suite()).splitlines()
    assert len(lines) <= 40 and lines[0].startswith("PASS")
    assert sum(line.startswith("real-") for line in lines) == 12
    assert "403 more cases (380 with random weights), by family; -v shows all:" in lines
    assert "  20 skipped: 20 for want of a GPU" in lines


def test_one_cause_is_told_once_however_many_cases_it_fails():
    text = pplreg.render(suite(failing=200))
    assert len(text.splitlines()) <= 60 and text.startswith("FAIL")
    assert text.count("next: pplreg locate") == 1
    assert "200 failing" in text and "noise floor is" in text


def test_verbose_names_every_case():
    result, text = suite(failing=5), io.StringIO()
    terminal.show(result, Console(file=text, width=200), verbose=True)
    assert {case.id for case in result.cases} <= set(text.getvalue().split())
