"""Outcomes as JUnit XML, which CI services show."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, indent, tostring

from nnmcu.regression.outcome import Outcome
from nnmcu.report.markup import tag
from nnmcu.text import printable


def junit_xml(outcomes: Sequence[Outcome]) -> bytes:
    errors = sum(each.exit_status > 1 for each in outcomes)
    suite = tag(
        "testsuite",
        *map(_case, outcomes),
        name="nnmcu",
        tests=str(len(outcomes)),
        failures=str(sum(not each.passed for each in outcomes) - errors),
        errors=str(errors),
        time=f"{sum(each.seconds for each in outcomes):.3f}",
    )
    root = tag("testsuites", suite)
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True))


def _case(outcome: Outcome) -> Element:
    def lines(kind: str, texts: Sequence[str], **attributes: str) -> Element:
        element = tag(kind, **attributes)
        element.text = "\n".join(map(printable, texts))
        return element

    case = tag("testcase", classname="nnmcu", name=outcome.name, time=f"{outcome.seconds:.3f}")
    if outcome.failures:
        kind = "error" if outcome.exit_status > 1 else "failure"
        case.append(lines(kind, outcome.failures, message=outcome.failures[0]))
    if outcome.remarks:
        case.append(lines("system-out", outcome.remarks))
    return case
