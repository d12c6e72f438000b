/* Arm's MPS2 images: a fixed clock and a CMSDK UART. */
#include "hal.h"

#define UART0_DATA REGISTER(0x40004000)
#define UART0_STATE REGISTER(0x40004004)
#define UART0_CTRL REGISTER(0x40004008)
#define UART0_BAUDDIV REGISTER(0x40004010)

enum { TX_FULL = BIT(0), RX_FULL = BIT(1) };

uint32_t hal_start(void) {
    UART0_BAUDDIV = ROUNDED(CLOCK_MHZ * MHZ, UART_BAUD);
    UART0_CTRL = 3; /* transmit and receive */
    return CLOCK_MHZ * MHZ;
}

void hal_send(uint8_t byte) {
    if (wait_for(&UART0_STATE, TX_FULL, 0)) UART0_DATA = byte;
}

int hal_receive(void) { return UART0_STATE & RX_FULL ? (uint8_t)UART0_DATA : -1; }
