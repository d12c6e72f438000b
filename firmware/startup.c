/* The vector table, the reset handler and the fault handler. */
#include "startup.h"
#include "hal.h"

#define NVIC_ICER(n) REGISTER(0xE000E180 + 4 * (n))
#define SCB_VTOR REGISTER(0xE000ED08)
#define SCB_CCR REGISTER(0xE000ED14)
#define SCB_CFSR REGISTER(0xE000ED28)
#define SCB_BFAR REGISTER(0xE000ED38)
#define SCB_CCSIDR REGISTER(0xE000ED80)
#define SCB_CSSELR REGISTER(0xE000ED84)
#define SCB_CPACR REGISTER(0xE000ED88)
#define FPU_FPCCR REGISTER(0xE000EF34)
#define SCB_ICIALLU REGISTER(0xE000EF50)
#define SCB_DCISW REGISTER(0xE000EF60)
#define SYST_CSR REGISTER(0xE000E010)

typedef struct { uint32_t r0, r1, r2, r3, r12, lr, pc, xpsr; } ExceptionFrame;

extern uint32_t nnmcu_vectors[], nnmcu_runner_end[], nnmcu_ram_end[];
extern uint32_t nnmcu_data_image[], nnmcu_data[], nnmcu_bss[], nnmcu_bss_end[];

NnmcuFault nnmcu_fault;
volatile bool nnmcu_lacks_ram;
uint32_t nnmcu_clock_hz;

static void enable_core_caches(void) {
#if defined CORTEX_M55 || defined CORTEX_M85
    SCB_CCR |= BIT(19); /* the cache that makes low-overhead loops free */
#endif
#if defined CORTEX_M7 || defined CORTEX_M55 || defined CORTEX_M85
    enum { DATA_CACHE = BIT(16), INSTRUCTION_CACHE = BIT(17), WAYS = 4 };
    SCB_CSSELR = 0;
    synchronise();
    uint32_t sets = (SCB_CCSIDR >> 13 & 0x7FFF) + 1;
    if (!(SCB_CCR & DATA_CACHE))
        for (uint32_t n = 0; n < sets * WAYS; n++) SCB_DCISW = n % WAYS << 30 | n / WAYS << 5;
    SCB_ICIALLU = 0;
    synchronise();
    SCB_CCR |= DATA_CACHE | INSTRUCTION_CACHE;
    synchronise();
#endif
}

/* Where there is no RAM, some chips fault and others ignore the write. It writes first, since a
 * read of RAM that was never written may fail a parity check. */
static void check_ram(void) {
    enum { PATTERN = 0x5A3C96E1 };
    volatile uint32_t *last = nnmcu_ram_end - 1;
    nnmcu_lacks_ram = true;
    *last = PATTERN;
    synchronise();
    if (*last != PATTERN) nnmcu_serve();
    nnmcu_lacks_ram = false;
}

static void clear(volatile uint32_t *start, const uint32_t *end) {
    while (start < end) *start++ = 0;
}

/* A bootloader jumps here without a reset, so nothing is taken to be in its reset state. */
__attribute__((used)) static _Noreturn void start(void) {
    SYST_CSR = 0;
    for (int n = 0; n < (__ARM_ARCH > 6 ? 8 : 1); n++) NVIC_ICER(n) = ~0u;
    SCB_VTOR = (uint32_t)nnmcu_vectors;
#if defined __ARM_FP || defined __ARM_FEATURE_MVE
    SCB_CPACR |= 0xFu << 20;
    FPU_FPCCR = 0; /* no handler uses the FPU, so every exception frame is the short one */
#endif
    synchronise();
    clear(nnmcu_stack_end, nnmcu_runner_end);
    nnmcu_clock_hz = hal_start();
    timer_start();
    __asm__ volatile("cpsie i");

    check_ram();
    for (int n = 0; nnmcu_data + n < nnmcu_bss; n++) nnmcu_data[n] = nnmcu_data_image[n];
    clear(nnmcu_bss, nnmcu_bss_end);
    enable_core_caches();
    nnmcu_clear_state();
    nnmcu_serve();
}

__attribute__((weak)) void hal_power_on(void) {}

__attribute__((naked)) void nnmcu_start(void) {
    __asm__("cpsid i\n movs r0, #0\n msr control, r0\n isb\n"
            "ldr r0, =nnmcu_stack_end\n mov sp, r0\n bl hal_power_on\n bl start\n .ltorg");
}

/* Returns from the exception through the frame `resume`, and so into the runner. */
__attribute__((used)) static void note_fault(const ExceptionFrame *frame, ExceptionFrame *resume) {
    bool stacked = (uint32_t *)frame >= nnmcu_stack && (uint32_t *)(frame + 1) <= nnmcu_stack_end;
    nnmcu_fault.pc = stacked ? frame->pc : 0;
    nnmcu_fault.happened = true;
    nnmcu_fault.status = stacked ? 0 : STACK_OVERFLOWED;
#if __ARM_ARCH > 6
    nnmcu_fault.address = SCB_BFAR;
    nnmcu_fault.status |= SCB_CFSR;
    SCB_CFSR = nnmcu_fault.status;
#endif
    resume->pc = (uint32_t)nnmcu_serve & ~1u;
    resume->xpsr = BIT(24); /* Thumb state */
}

/* The stack may have overflowed, so it is given up before any C runs. */
__attribute__((naked)) static void on_fault(void) {
    __asm__("mov r0, sp\n ldr r1, =nnmcu_stack_end - 32\n mov sp, r1\n"
            "ldr r2, =note_fault\n bx r2\n .ltorg");
}

__attribute__((used, section(".vectors"))) static const struct {
    uint32_t *stack;
    void (*reset)(void), (*faults[13])(void), (*systick)(void);
} vectors = {nnmcu_stack_end, nnmcu_start, {[0 ... 12] = on_fault}, timer_interrupt};
