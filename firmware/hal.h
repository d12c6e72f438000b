/* What each chip family provides. The toolchain defines CLOCK_MHZ, UART, UART_BAUD, TX_PIN,
 * RX_PIN and PIN_FUNCTION from the board's profile. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Optional: what must come before the first write to RAM. It may not use the stack. */
void hal_power_on(void);

/* Starts the clock and the UART, whatever a bootloader left behind. Returns the core's clock in
 * Hz, which is the internal oscillator's if CLOCK_MHZ could not be reached. */
uint32_t hal_start(void);
void hal_send(uint8_t byte);
int hal_receive(void); /* -1 if no byte is waiting */

void timer_start(void);
uint32_t timer_cycles(void); /* wraps around */
void timer_interrupt(void);

#define MHZ 1000000u
#define BIT(n) (1u << (n))
#define REGISTER(address) (*(volatile uint32_t *)(address))
#define ROUNDED(dividend, divisor) (((dividend) + (divisor) / 2) / (divisor))

static inline void modify(volatile uint32_t *reg, uint32_t mask, uint32_t value) {
    *reg = (*reg & ~mask) | value;
}

/* Whether the masked bits reached the value. It gives up after 2 million cycles or more. */
static inline bool wait_for(volatile uint32_t *reg, uint32_t mask, uint32_t value) {
    for (uint32_t tries = 400000; tries; tries--)
        if ((*reg & mask) == value) return true;
    return false;
}

static inline bool wait_set(volatile uint32_t *reg, uint32_t bits) {
    return wait_for(reg, bits, bits);
}

static inline void synchronise(void) { __asm__ volatile("dsb\n isb" ::: "memory"); }
