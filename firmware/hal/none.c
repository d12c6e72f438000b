/* For a chip that nnmcu has no drivers for. Only the emulators run its image, and they call the
 * model directly. */
#include "hal.h"

uint32_t hal_start(void) { return CLOCK_MHZ * MHZ; }

void hal_send(uint8_t byte) { (void)byte; }

int hal_receive(void) { return -1; }
