/* What the start-up code and a runner expect of each other. */
#pragma once
#include <stdint.h>

typedef struct {
    uint32_t exception; /* its number, or 0 if there has been no fault */
    uint32_t pc;        /* 0 if the stack overflowed */
    uint32_t status;    /* CFSR; ARMv6-M has none */
    uint32_t address;   /* of the data, if the status says that it is valid */
} Fault;

extern Fault nnmcu_fault;
extern uint32_t nnmcu_clock_hz;
extern uint32_t nnmcu_stack[], nnmcu_stack_end[];

/* Serves the host for ever. After a fault it is started again, on an empty stack. */
_Noreturn void nnmcu_serve(void);
