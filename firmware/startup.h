/* What the start-up code and a runner expect of each other. */
#pragma once
#include <stdint.h>

enum { STACK_OVERFLOWED = 1 << 12 }; /* as in CFSR */

typedef struct {
    uint32_t happened;
    uint32_t pc;      /* 0 if the stack overflowed */
    uint32_t status;  /* the bits of CFSR, which ARMv6-M lacks */
    uint32_t address; /* of the data, if the status says that it is valid */
} Fault;

extern Fault nnmcu_fault;
extern uint32_t nnmcu_clock_hz;
extern const uint32_t nnmcu_image[], nnmcu_image_end[];
extern uint32_t nnmcu_stack[], nnmcu_stack_end[];

/* Serves the host for ever. After a fault it is started again, on an empty stack. */
_Noreturn void nnmcu_serve(void);
