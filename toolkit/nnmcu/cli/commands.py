"""One function for each command, which returns its exit status."""

from argparse import Namespace
from typing import Any

from rich.console import Group
from rich.text import Text

from nnmcu import api
from nnmcu.api.overwriting import check_outputs
from nnmcu.api.progress import counter
from nnmcu.api.validation import save_outputs
from nnmcu.api.verdict import judge_on_host
from nnmcu.boards import ANY_STM32, all_boards, load_board
from nnmcu.boards.cores import CORES
from nnmcu.cli.features import features as features
from nnmcu.cli.loading import (
    chosen_board,
    chosen_training,
    compile_options,
    compiled_for,
    connected,
    input_paths,
    loaded,
    named_boards,
)
from nnmcu.cli.screen import progress_bar, show, width
from nnmcu.cli.training import analyze_training
from nnmcu.cli.training import train as train
from nnmcu.errors import BadInput
from nnmcu.files import write_file
from nnmcu.report import tables, terminal
from nnmcu.report.page import render_page
from nnmcu.targets import RunFailed, RunInterrupted
from nnmcu.text import printable


def deploy(args: Namespace) -> int:
    check_outputs([args.save_outputs, args.report], input_paths(args))
    with progress_bar() as progress, connected(args, progress) as device:
        model = device.compiled.model
        try:
            report = api.compare(device, progress=progress, **_limits(args))
        except (RunFailed, RunInterrupted) as error:
            count = len(error.outputs[0])
            if args.save_outputs and count:
                save_outputs(model, error.outputs, args.save_outputs)
                error.add_note(f"the first {count} samples' outputs are saved")
            raise
    if args.save_outputs:
        save_outputs(model, report.raw, args.save_outputs)
    if args.report:
        write_file(args.report, report.to_html())
    show(args.json, report, terminal.render(report, width()))
    return 0 if report.passed else 1


def generate(args: Namespace) -> int:
    chosen = named_boards(args, [] if args.portable else [args.board])
    board = chosen[0] if chosen else None
    with progress_bar() as progress, loaded(args, chosen, progress) as model:
        compiled = compiled_for(
            args,
            model,
            board,
            name=args.name,
            weights_section=args.weights_section,
            code_section=args.code_section,
        )
        paths = api.generate(compiled, args.out, projects=args.project, runner=args.runner)
        verdict = judge_on_host(compiled.model, progress=progress, **_limits(args))
    passed = verdict is None or verdict.passed
    library, precision = compiled.library, compiled.model.precision
    result = {
        "passed": passed,
        "checks": verdict.checks if verdict else (),
        "scores": verdict.scores if verdict else (),
        "scored_samples": verdict.scored_samples if verdict else 0,
        "files": list(map(str, paths)),
        "precision": precision,
        "arena_bytes": library.arena_bytes,
        "state_bytes": library.state_bytes,
        "notes": (*compiled.notes, *(verdict.notes if verdict else ())),
    }
    lines = [f"wrote {path}" for path in paths] + [f"note: {note}" for note in compiled.notes]
    lines.append(f"{precision}; arena {library.arena_bytes:,} B, state {library.state_bytes:,} B")
    judgement = [terminal.render_verdict(verdict, width())] if verdict else []
    show(args.json, result, Group(*map(Text, map(printable, lines)), *judgement))
    return 0 if passed else 1


def analyze(args: Namespace) -> int:
    if chosen_training(args):
        return analyze_training(args)
    check_outputs([args.report], input_paths(args))
    chosen = named_boards(args, args.board)
    with progress_bar() as progress, loaded(args, chosen or all_boards(), progress) as model:
        if args.dump in ("plan", "candidates"):
            compiled_for(args, model, chosen[0] if chosen else load_board(ANY_STM32))
        analysis = api.analyze(model, chosen, progress=progress, **compile_options(args))
    if args.report:
        write_file(args.report, render_page(analysis))
    show(args.json, analysis, terminal.render(analysis, width()))
    return 0


def bench(args: Namespace) -> int:
    with progress_bar() as progress, connected(args, progress) as device:
        result = api.bench(device, repeats=args.repeats, warmup=args.warmup, progress=progress)
    show(args.json, result, terminal.render(result, width()))
    return 0


def test(args: Namespace) -> int:
    from nnmcu.regression import check_all, junit_xml, read_suite

    suite = read_suite(args.suite)
    inputs = [args.suite, *(path for case in suite for path in case.input_paths)]
    baselines = [case.baseline for case in suite]
    if args.update:
        check_outputs([args.junit, *baselines], inputs)
    else:
        check_outputs([args.junit], [*inputs, *baselines])
    cases = [case for case in suite if args.only in case.name]
    if not cases:
        raise BadInput(f"no test of {args.suite} has {args.only!r} in its name")
    with progress_bar() as progress:
        outcomes = check_all(cases, update=args.update, progress=progress)
    if args.junit:
        write_file(args.junit, junit_xml(outcomes))
    lines = []
    for outcome in outcomes:
        lines.append(Text.assemble(terminal.mark(outcome.passed), f" {outcome.name}"))
        lines += [Text(f"     {printable(each)}") for each in outcome.failures + outcome.remarks]
    failed = sum(not outcome.passed for outcome in outcomes)
    lines.append(Text(f"{len(outcomes) - failed} passed, {failed} failed"))
    show(args.json, {"passed": not failed, "tests": outcomes}, Group(*lines))
    return max(outcome.exit_status for outcome in outcomes)


def firmware(args: Namespace) -> int:
    from nnmcu.targets.connect import flash
    from nnmcu.targets.emulator import estimate_profile
    from nnmcu.targets.flashing.usb_drive import image_file
    from nnmcu.toolchain.mlperf import mlperf_advice

    if not (args.out or args.flash):
        raise BadInput("there is nothing to do with the firmware", "give --out FILE or --flash")
    if not args.flash and (args.port or args.flash_with or args.flash_port or args.drive):
        raise BadInput("the board's options do nothing without --flash", "add it, or drop them")
    check_outputs([args.out], input_paths(args))
    board, lines = chosen_board(args), []
    board.require_drivers()
    with progress_bar() as progress, loaded(args, [board], progress) as model:
        compiled = compiled_for(args, model, board)
        image = compiled.firmware(args.mlperf)
        if args.mlperf:
            estimate = estimate_profile(compiled.firmware(), compiled.model.typical_sample())
            lines.append(mlperf_advice(board, args.mlperf, estimate.milliseconds))
        if args.out:
            write_file(args.out, image_file(image, args.out.suffix.lower()[1:]))
            lines.append(printable(f"wrote {args.out}"))
        flashed = False
        if args.flash:
            advance = counter(progress, "flashing", image.flash_bytes)
            flashed = flash(image, args.port, args.flash_with, args.flash_port, args.drive, advance)
            lines.append("flashed the board" if flashed else "the board holds this image already")
    lines.append(f"{image.flash_bytes:,} B of flash, {image.ram_bytes:,} B of RAM")
    result = {"flash_bytes": image.flash_bytes, "ram_bytes": image.ram_bytes, "flashed": flashed}
    show(args.json, result, "\n".join(lines))
    return 0


def boards(args: Namespace) -> int:
    known = all_boards()
    keys: tuple[str, ...] = ("name", "description", "core", "clock_hz", "flash_bytes", "ram_bytes")
    keys += ("verified", "has_drivers")
    listed = [{key: getattr(board, key) for key in keys} for board in known]
    table = terminal.render_table(tables.boards_table(known), width())
    others = (
        f"For any other board, name its core ({', '.join(CORES)}), with --ram-kib and --flash-kib."
    )
    show(args.json, {"boards": listed}, Group(table, Text(others)))
    return 0


def virtual_board(args: Namespace) -> int:
    from nnmcu.targets.virtual import VirtualBoard

    board = load_board(args.board)
    with VirtualBoard(board, args.tcp) as virtual:
        text = printable(f"A virtual {board.name} waits at --port {virtual.port} until Ctrl-C")
        show(args.json, {"board": board.name, "port": virtual.port}, text)
        virtual.wait()
    return 0


def _limits(args: Namespace) -> dict[str, Any]:
    return {"min_sqnr_db": args.min_sqnr, "max_accuracy_drop": args.max_accuracy_drop}
