/* What the runner knows of a model. The toolchain generates the definitions. */
#pragma once
#include <stdint.h>

enum { BUFFER_ARENA, BUFFER_STATE, BUFFER_FIRST_INPUT }; /* the inputs, and then the outputs */

/* A buffer's address and size. The size is 0 if there is no such buffer. */
uint8_t *nnmcu_buffer(uint32_t index, uint32_t *bytes);
void nnmcu_clear_state(void);
void nnmcu_infer(const void *first_input);

/* The runner's own, which the model calls as each layer starts. */
void nnmcu_trace(int layer);
