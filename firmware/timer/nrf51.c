/* The nRF51 has neither DWT nor SysTick, but its TIMER0 counts at the core's 16 MHz. */
#include "hal.h"

#define TIMER0_TASKS_START REGISTER(0x40008000)
#define TIMER0_TASKS_CAPTURE REGISTER(0x40008040)
#define TIMER0_BITMODE REGISTER(0x40008508)
#define TIMER0_PRESCALER REGISTER(0x40008510)
#define TIMER0_CC REGISTER(0x40008540)

void timer_start(void) {
    TIMER0_BITMODE = 3; /* 32 bits */
    TIMER0_PRESCALER = 0;
    TIMER0_TASKS_START = 1;
}

void timer_interrupt(void) {}

uint32_t timer_cycles(void) {
    TIMER0_TASKS_CAPTURE = 1;
    return TIMER0_CC;
}
