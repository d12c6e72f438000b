/* The runner in nnmcu's own images, on the drivers of hal.h. */
#include "hal.h"
#include "startup.h"

#define STACK_PAINT 0xA5C3E187u

/* The hash is of the flash as it is, so an image that was only partly written is not taken for
 * the one before it, nor for the one after. */
static void hash_flash(uint32_t hash[2]) {
    uint32_t mixed = 0, sum = 0;
    for (const uint32_t *word = nnmcu_image; word < nnmcu_image_end; word++) {
        mixed = ((mixed << 13 | mixed >> 19) ^ *word) * 0x9E3779B1u;
        sum += mixed;
    }
    hash[0] = mixed;
    hash[1] = sum;
}

static uint32_t infer(const void *first_input, uint32_t *stack_bytes) {
    uint32_t *stack_pointer;
    __asm__ volatile("mov %0, sp" : "=r"(stack_pointer));
    for (volatile uint32_t *word = nnmcu_stack; word < stack_pointer; word++) *word = STACK_PAINT;

    uint32_t start = timer_cycles();
    nnmcu_infer(first_input);
    uint32_t cycles = timer_cycles() - start;

    volatile uint32_t *deepest = nnmcu_stack;
    while (deepest < stack_pointer && *deepest == STACK_PAINT) deepest++;
    *stack_bytes = (uint32_t)(stack_pointer - deepest) * sizeof *deepest;
    /* On some chips, the addresses below RAM ignore writes instead of faulting. */
    if (deepest == nnmcu_stack) nnmcu_fault = (NnmcuFault){true, 0, STACK_OVERFLOWED, 0};
    return cycles;
}

_Noreturn void nnmcu_serve(void) {
    static const NnmcuImage image = {hash_flash, infer, &nnmcu_fault, &nnmcu_lacks_ram, CHIP_ID};
    const NnmcuPort port = {hal_receive, hal_send, timer_cycles, nnmcu_clock_hz, &image};
    nnmcu_runner_start(&port);
    for (;;) nnmcu_runner_poll();
}
