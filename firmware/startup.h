/* What the start-up code and a runner expect of each other. */
#pragma once
#include "runner/nnmcu_runner.h"

enum { STACK_OVERFLOWED = 1 << 12 }; /* as in CFSR */

extern NnmcuFault nnmcu_fault;
extern volatile bool nnmcu_lacks_ram; /* the chip has less than its profile says */
extern uint32_t nnmcu_clock_hz;
extern const uint32_t nnmcu_image[], nnmcu_image_end[];
extern uint32_t nnmcu_stack[], nnmcu_stack_end[];

/* Serves the host for ever. After a fault it is started again, on an empty stack. */
_Noreturn void nnmcu_serve(void);
