"""Virtual boards with faulty lines and with timers that count."""

import random
import time

from nnmcu.targets.estimate.counter import CycleCounter

DWT_CYCCNT, SYST_CVR, SCB_ICSR = 0xE0001004, 0xE000E018, 0xE000ED04
SYSTICK_EXCEPTION, SYSTICK_PERIOD = 15, 1 << 24


def add_noise(line, seed, one_in):
    """Drop, flip or delay one byte in so many, both ways. Returns the list of what was done."""
    events, send, receive = [], line.send, line.receive

    def spoil(data, generator):
        spoiled = bytearray()
        for byte in data:
            event = (
                None if generator.randrange(one_in) else generator.choice(("drop", "flip", "delay"))
            )
            if event:
                events.append(event)
            if event == "delay":
                time.sleep(0.25)
            if event != "drop":
                spoiled.append(byte ^ 1 << generator.randrange(8) if event == "flip" else byte)
        return bytes(spoiled)

    outward, inward = random.Random(seed), random.Random(seed + 1000)
    line.send = lambda data: send(spoil(data, outward))
    line.receive = lambda: spoil(receive(), inward)
    return events


def add_timers(chip, image, start=0):
    """Drive DWT and SysTick from the cycle estimate, so that the chip passes for a real one."""
    power_on, counters, interrupts = chip.power_on, [], []

    def cycles():
        return start + counters[-1].cycles

    def counting_power_on(flash):
        pc = power_on(flash)
        counters.append(CycleCounter(chip.engine, image))
        return pc

    def interrupt_state():
        if len(interrupts) >= cycles() // SYSTICK_PERIOD:
            return 0
        interrupts.append(cycles())
        chip.interrupt(SYSTICK_EXCEPTION)
        return 1 << 26

    chip.power_on = counting_power_on
    chip.readers[DWT_CYCCNT] = lambda: cycles() % (1 << 32)
    chip.readers[SYST_CVR] = lambda: -cycles() % SYSTICK_PERIOD
    chip.readers[SCB_ICSR] = interrupt_state
    return interrupts
