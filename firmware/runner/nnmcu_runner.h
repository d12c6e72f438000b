/* nnmcu's runner: it lets `nnmcu deploy --port` and `nnmcu bench` drive a model on this board.
 *
 * Give it the board's serial port and call it for ever. Nothing else may use that port.
 *
 *     static NnmcuPort port;
 *     port.read_byte = my_read_byte;
 *     port.write_byte = my_write_byte;
 *     port.clock_hz = SystemCoreClock;
 *     nnmcu_runner_start(&port);
 *     for (;;) nnmcu_runner_poll();
 */
#ifndef NNMCU_RUNNER_H
#define NNMCU_RUNNER_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What the fault handler of nnmcu's own images has seen. */
typedef struct {
    uint32_t happened;
    uint32_t pc;      /* 0 if the stack overflowed */
    uint32_t status;  /* the bits of CFSR, which ARMv6-M lacks */
    uint32_t address; /* of the data, if the status says that it is valid */
} NnmcuFault;

/* What nnmcu's own images add, since they own the flash, the stack and the fault handler. */
typedef struct {
    void (*hash_flash)(uint32_t hash[2]);
    uint32_t (*infer)(const void *first_input, uint32_t *stack_bytes); /* returns the cycles */
    NnmcuFault *fault;
    const volatile bool *lacks_ram;
    uint32_t chip_id;
} NnmcuImage;

typedef struct {
    int (*read_byte)(void); /* returns -1 at once if no byte is waiting */
    void (*write_byte)(uint8_t byte);
    uint32_t (*cycles)(void); /* the core's, and it may wrap; NULL takes the DWT's counter */
    uint32_t clock_hz;        /* the core's */
    const NnmcuImage *image;  /* NULL in your own firmware */
} NnmcuPort;

/* The port must stay where it is. */
void nnmcu_runner_start(const NnmcuPort *port);

/* Takes the bytes that are waiting. It returns when none is left, or after it has written a reply,
 * which a port that buffers should then send. */
void nnmcu_runner_poll(void);

/* Starts the cycle counter of Cortex-M3 and above. Returns false if the core has none. */
static inline bool nnmcu_start_dwt(void) {
#if defined __ARM_ARCH_PROFILE && __ARM_ARCH_PROFILE == 'M' && defined __thumb2__
    volatile uint32_t *const dwt = (volatile uint32_t *)0xE0001000;
    *(volatile uint32_t *)0xE000EDFC |= 1u << 24;  /* TRCENA */
    *(volatile uint32_t *)0xE0001FB0 = 0xC5ACCE55; /* Cortex-M7 locks the unit */
    dwt[0] |= 1;
    uint32_t before = dwt[1];
    __asm__ volatile("dsb\n isb" ::: "memory");
    return dwt[1] != before;
#else
    return false;
#endif
}

static inline uint32_t nnmcu_dwt_cycles(void) { return *(volatile uint32_t *)0xE0001004; }

/* What the runner knows of the model. nnmcu generates the definitions. */
enum { NNMCU_ARENA, NNMCU_STATE, NNMCU_FIRST_INPUT }; /* the inputs, and then the outputs */
extern const uint32_t nnmcu_model_digest[2];
uint8_t *nnmcu_buffer(uint32_t index, uint32_t *bytes); /* of 0 bytes if there is no such buffer */
void nnmcu_clear_state(void);
void nnmcu_infer(const void *first_input);

/* The model calls this as each layer starts. */
void nnmcu_trace(int layer);

#ifdef __cplusplus
}
#endif

#endif
