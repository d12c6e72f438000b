/* Arm's MPS2 images, and the MPS3's AN547: a fixed clock and a CMSDK UART. */
#include "hal.h"

#define UART0 (__ARM_ARCH < 8 ? 0x40004000 : 0x49303000)
#define UART0_DATA REGISTER(UART0)
#define UART0_STATE REGISTER(UART0 + 0x04)
#define UART0_CTRL REGISTER(UART0 + 0x08)
#define UART0_BAUDDIV REGISTER(UART0 + 0x10)
#define UART_CLOCK_HZ (25 * MHZ)

enum { TX_FULL = BIT(0), RX_FULL = BIT(1) };

uint32_t hal_start(void) {
    UART0_BAUDDIV = ROUNDED(UART_CLOCK_HZ, UART_BAUD);
    UART0_CTRL = 3; /* transmit and receive */
    return CLOCK_MHZ * MHZ;
}

void hal_send(uint8_t byte) {
    if (wait_for(&UART0_STATE, TX_FULL, 0)) UART0_DATA = byte;
}

int hal_receive(void) { return UART0_STATE & RX_FULL ? (uint8_t)UART0_DATA : -1; }
