"""Fitting a model to a board and to budgets, which `auto` may do by changing its precision.

The quantiser knows what each width does to accuracy, and the planner what it costs on a core. They
meet here: the quantiser offers models, and each is planned to see whether it fits.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from nnmcu.api.conversion import conversion_costs, converted_inputs
from nnmcu.api.model import Model
from nnmcu.boards import Board
from nnmcu.choices import Optimize
from nnmcu.emit.library import Library
from nnmcu.errors import BadInput, DoesNotFit, ToolchainError
from nnmcu.isa import instruction_set
from nnmcu.machine import Machine
from nnmcu.plan import plan
from nnmcu.plan.program import Program
from nnmcu.quantize import Quantized
from nnmcu.quantize.halves import with_sums_in_halves
from nnmcu.targets import Profile
from nnmcu.targets.emulator import estimate_profile
from nnmcu.toolchain import build

_MOST_CODE_BYTES_A_LAYER = 4096
_CONVERSION_CYCLES = 70  # for each value of an input with a scale for each feature, with an FPU


@dataclass(frozen=True)
class Budget:
    """The most that the model itself may take, as the report counts it. None sets no limit."""

    ram_bytes: int | None = None  # the arena and the state
    flash_bytes: int | None = None
    milliseconds: float | None = None  # in the worst case, by the emulator's estimate

    def __post_init__(self) -> None:
        for flag, value in self.flags.items():
            if not 0 < float(value) < math.inf:
                raise BadInput(f"{flag} cannot be {value}", "give a number above zero")

    @property
    def flags(self) -> dict[str, str]:
        """The limits that are set, as the command line spells them."""
        limits = zip(("--max-ram", "--max-flash", "--max-ms"), vars(self).values(), strict=True)
        return {flag: f"{value:.12g}" for flag, value in limits if value is not None}


@dataclass(frozen=True)
class Fitted:
    """A model that fits, with its plan and its C."""

    model: Model
    program: Program
    library: Library
    is_narrowed: bool = False  # it is less accurate than was asked, in order to fit


@dataclass(frozen=True)
class Fitter:
    """Compiles models under one set of limits. `write` turns a model's plan into C."""

    board: Board | None
    whole_machine: Machine  # before the budget takes anything away
    budget: Budget
    optimize: Optimize
    write: Callable[[Model, Program], Library]

    def __post_init__(self) -> None:
        if self.board is None and (self.budget.flash_bytes or self.budget.milliseconds):
            raise BadInput("the flash and the time of portable C are not known", "name a board")

    @property
    def machine(self) -> Machine:
        machine = self.whole_machine
        return replace(machine, ram_bytes=min(machine.ram_bytes, self.budget.ram_bytes or 1 << 30))

    def best(self, model: Model) -> Fitted:
        """Raises DoesNotFit if the model does not fit in any precision that it may take."""
        if (quantized := model.quantized).precision == "float16":
            core_can = instruction_set(self.machine).half_inputs is not None
            graph = with_sums_in_halves(quantized.graph, core_can)
            model = model.with_quantized(replace(quantized, graph=graph))
        try:
            fitted = self._fit(model)
        except DoesNotFit as error:
            if fitted_float := self._in_float(model, "integers do not fit the limits"):
                return fitted_float
            return replace(self._narrowed(model, error), is_narrowed=True)
        return self._faster_in_float(fitted) or fitted

    def _faster_in_float(self, integer: Fitted) -> Fitted | None:
        """Wide tensors, doubled products or many conversions can cost more than an FPU does."""
        if self.optimize != "speed":
            return None
        scaled = sum(integer.library.inputs[n].tensor.size for n in converted_inputs(integer.model))
        cycles = integer.program.cycles + _CONVERSION_CYCLES * scaled
        return self._in_float(integer.model, "that is faster than integers on this core", cycles)

    def _in_float(self, model: Model, reason: str, most_cycles: float = math.inf) -> Fitted | None:
        quantized = model.quantized
        may_change = quantized.within and quantized.precision != "float32"
        request = quantized.request
        if not (may_change and request and self.machine.has_fpu) or request.recipe.layer_precisions:
            return None
        in_float = Quantized(request.graph, "float32", request=request)
        model = model.with_quantized(in_float.noted(f"The model stays float32, as {reason}."))
        with suppress(DoesNotFit):
            program = self._plan(model)
            if program.cycles < most_cycles:
                return self._fit(model, program, is_optional=True)
        return None

    def _narrowed(self, model: Model, error: DoesNotFit) -> Fitted:
        within, request = model.quantized.within, model.quantized.request
        if within is None or model.quantized.precision == "int8":
            raise error
        refusals: list[DoesNotFit | None] = []

        def fits(candidate: Quantized) -> bool:
            try:
                self._fit(model.with_quantized(candidate), is_optional=True)
            except DoesNotFit as refusal:
                refusals.append(refusal)
                return False
            refusals.append(None)
            return True

        if narrower := within(fits):
            note = (
                "In the precision that the accuracy goal asks for, the model does not fit, so it is"
                " the most accurate one that does."
            )
            return self._fit(model.with_quantized(replace(narrower, request=request).noted(note)))
        if None in refusals:
            reason = "narrower layers would fit, but leave it under 20 dB"
            raise DoesNotFit(f"{error.message}; {reason}", error.hint)
        raise refusals[-1] or error  # that of the narrowest

    def _plan(self, model: Model) -> Program:
        try:
            if model.stream:
                return model.stream.plan(self.machine, self.optimize)
            return plan(model.graph, self.machine, self.optimize)
        except DoesNotFit as error:
            if self.machine.ram_bytes == self.budget.ram_bytes:
                raise DoesNotFit(f"with --max-ram, {error.message}", error.hint) from None
            raise

    def _fit(
        self, model: Model, program: Program | None = None, *, is_optional: bool = False
    ) -> Fitted:
        """`is_optional` says that another precision could be taken instead."""
        program = program or self._plan(model)
        library = self.write(model, program)
        if self.board and (self.budget.flash_bytes or self.budget.milliseconds):
            self._check_budget(model, library, self.board)
        elif self.board and (is_optional or model.quantized.widened):
            with suppress(ToolchainError):  # `generate` needs no compiler
                check_flash(library, self.board)
        return Fitted(model, program, library)

    def _check_budget(self, model: Model, library: Library, board: Board) -> None:
        image, conversions = build(library, board), conversion_costs(model, library, board)
        flash_bytes = image.model_flash_bytes + sum(each.flash_bytes for each in conversions)
        if (most_bytes := self.budget.flash_bytes) and flash_bytes > most_bytes:
            raise DoesNotFit(
                f"the model needs {flash_bytes:,} B of flash, and --max-flash is {most_bytes:,}",
                "raise the budget, or shrink the model",
            )
        if most_milliseconds := self.budget.milliseconds:
            profile = estimate_profile(image, model.typical_sample())
            cycles = profile.cycles + skipped_cycles(library, profile)
            cycles += sum(each.cycles for each in conversions)
            if (milliseconds := 1000 * cycles / board.clock_hz) > most_milliseconds:
                raise DoesNotFit(
                    f"the model takes {milliseconds:.3f} ms (estimated), and --max-ms is"
                    f" {most_milliseconds:g}",
                    "raise the budget, choose a faster board, or shrink the model",
                )


def skipped_cycles(library: Library, profile: Profile) -> int:
    """What the profiled run would have taken more, had no layer skipped any zero inputs."""
    layers = zip(library.layers, profile.layer_cycles, strict=True)
    return sum(max((layer.worst_cycles or 0) - cycles, 0) for layer, cycles in layers)


def check_flash(library: Library, board: Board) -> None:
    """Raises DoesNotFit if the code and constants outgrow the flash. Builds only if in doubt."""
    if most_flash_bytes(library) > board.machine.flash_bytes:
        build(library, board)


def most_flash_bytes(library: Library) -> int:
    """A generous guess, for which nothing needs to be built."""
    constant_bytes = sum(layer.constant_bytes for layer in library.layers)
    return constant_bytes + _MOST_CODE_BYTES_A_LAYER * (len(library.layers) + 8)
