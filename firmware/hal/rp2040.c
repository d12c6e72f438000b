/* RP2040 with a 12 MHz crystal. rp2040.S has already set up the flash. */
#include "hal.h"

#define CLOCKS_CLK_REF_CTRL REGISTER(0x40008030)
#define CLOCKS_CLK_REF_DIV REGISTER(0x40008034)
#define CLOCKS_CLK_REF_SELECTED REGISTER(0x40008038)
#define CLOCKS_CLK_SYS_CTRL REGISTER(0x4000803C)
#define CLOCKS_CLK_SYS_DIV REGISTER(0x40008040)
#define CLOCKS_CLK_SYS_SELECTED REGISTER(0x40008044)
#define CLOCKS_CLK_PERI_CTRL REGISTER(0x40008048)
#define RESETS_RESET REGISTER(0x4000C000)
#define RESETS_RESET_DONE REGISTER(0x4000C008)
#define IO_BANK0_GPIO_CTRL(pin) REGISTER(0x40014004 + 8 * (pin))
#define PADS_BANK0_GPIO(pin) REGISTER(0x4001C004 + 4 * (pin))
#define XOSC_CTRL REGISTER(0x40024000)
#define XOSC_STATUS REGISTER(0x40024004)
#define XOSC_STARTUP REGISTER(0x4002400C)
#define PLL_SYS_CS REGISTER(0x40028000)
#define PLL_SYS_PWR REGISTER(0x40028004)
#define PLL_SYS_FBDIV_INT REGISTER(0x40028008)
#define PLL_SYS_PRIM REGISTER(0x4002800C)
#define UART0 0x40034000
#define UART1 0x40038000
#define UART_DR REGISTER(UART + 0x00)
#define UART_FR REGISTER(UART + 0x18)
#define UART_IBRD REGISTER(UART + 0x24)
#define UART_FBRD REGISTER(UART + 0x28)
#define UART_LCR_H REGISTER(UART + 0x2C)
#define UART_CR REGISTER(UART + 0x30)

#define DIVISOR(hz) ROUNDED(4 * (hz), UART_BAUD) /* in 64ths */

enum { IO_BANK0 = BIT(5), PADS_BANK0 = BIT(8), PLL_SYS = BIT(12) };
enum { RX_EMPTY = BIT(4), TX_FULL = BIT(5), CRYSTAL_HZ = 12 * MHZ, RING_OSCILLATOR_HZ = 6500000 };

static bool reset(uint32_t blocks) {
    RESETS_RESET |= blocks;
    RESETS_RESET &= ~blocks;
    return wait_set(&RESETS_RESET_DONE, blocks);
}

static bool start_crystal(void) {
    enum { RANGE_1_TO_15_MHZ = 0xAA0, ENABLE = 0xFAB << 12, FROM_CRYSTAL = 2 };
    CLOCKS_CLK_SYS_CTRL &= ~1u; /* the core follows the reference clock */
    wait_set(&CLOCKS_CLK_SYS_SELECTED, BIT(0));
    CLOCKS_CLK_SYS_DIV = CLOCKS_CLK_REF_DIV = 1 << 8;
    XOSC_STARTUP = 6 * CRYSTAL_HZ / 1000 / 256; /* 6 ms */
    XOSC_CTRL = RANGE_1_TO_15_MHZ | ENABLE;
    if (!wait_set(&XOSC_STATUS, BIT(31))) return false;
    CLOCKS_CLK_REF_CTRL = FROM_CRYSTAL;
    return wait_set(&CLOCKS_CLK_REF_SELECTED, BIT(FROM_CRYSTAL));
}

static bool start_pll(void) {
    if (!reset(PLL_SYS)) return false;
    PLL_SYS_CS = 1; /* the reference / 1 */
    PLL_SYS_FBDIV_INT = CLOCK_MHZ;
    PLL_SYS_PWR &= ~(BIT(0) | BIT(5)); /* power to the PLL and its oscillator */
    if (!wait_set(&PLL_SYS_CS, BIT(31))) return false;
    PLL_SYS_PRIM = 6 << 16 | 2 << 12; /* / 12 */
    PLL_SYS_PWR &= ~BIT(3);
    CLOCKS_CLK_SYS_CTRL = 0; /* the auxiliary source is the PLL; only then switch to it */
    CLOCKS_CLK_SYS_CTRL = 1;
    return wait_set(&CLOCKS_CLK_SYS_SELECTED, BIT(1));
}

uint32_t hal_start(void) {
    bool crystal = start_crystal(), fast = crystal && start_pll();
    uint32_t divisor = fast ? DIVISOR(CLOCK_MHZ * MHZ) : DIVISOR(CRYSTAL_HZ);
    CLOCKS_CLK_PERI_CTRL = BIT(11); /* on, from the core's clock */
    reset(IO_BANK0 | PADS_BANK0 | BIT(UART == UART0 ? 22 : 23));
    UART_IBRD = divisor / 64;
    UART_FBRD = divisor % 64;
    UART_LCR_H = 3 << 5 | BIT(4);       /* 8 bits, with the FIFOs */
    UART_CR = BIT(0) | BIT(8) | BIT(9); /* on, to transmit and receive */
    modify(&PADS_BANK0_GPIO(RX_PIN), 3 << 2, BIT(3)); /* pulled up */
    IO_BANK0_GPIO_CTRL(TX_PIN) = PIN_FUNCTION;
    IO_BANK0_GPIO_CTRL(RX_PIN) = PIN_FUNCTION;
    return fast ? CLOCK_MHZ * MHZ : crystal ? CRYSTAL_HZ : RING_OSCILLATOR_HZ;
}

void hal_send(uint8_t byte) {
    if (wait_for(&UART_FR, TX_FULL, 0)) UART_DR = byte;
}

int hal_receive(void) { return UART_FR & RX_EMPTY ? -1 : (uint8_t)UART_DR; }
