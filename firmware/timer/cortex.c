/* Cycles from the DWT's counter, or from SysTick on a core without one. */
#include "hal.h"
#include "runner/nnmcu_runner.h"

#define SYST_CSR REGISTER(0xE000E010)
#define SYST_RVR REGISTER(0xE000E014)
#define SYST_CVR REGISTER(0xE000E018)
#define SCB_ICSR REGISTER(0xE000ED04)

enum { SYSTICK_PERIOD = BIT(24), SYSTICK_PENDING = BIT(26) };

static bool has_dwt;
static volatile uint32_t wrapped_cycles;

void timer_start(void) {
    has_dwt = nnmcu_start_dwt();
    if (has_dwt) return;
    SYST_RVR = SYSTICK_PERIOD - 1;
    SYST_CVR = 0;
    SYST_CSR = 7; /* the core's clock, with the interrupt */
}

void timer_interrupt(void) { wrapped_cycles += SYSTICK_PERIOD; }

uint32_t timer_cycles(void) {
    if (has_dwt) return nnmcu_dwt_cycles();
    uint32_t wrapped, count;
    do { /* again if a wrap came between the reads, or is still to be counted */
        wrapped = wrapped_cycles;
        count = SYST_CVR;
    } while (SCB_ICSR & SYSTICK_PENDING || wrapped != wrapped_cycles);
    return wrapped + (-count & (SYSTICK_PERIOD - 1)); /* the interrupt comes as it reaches 0 */
}
