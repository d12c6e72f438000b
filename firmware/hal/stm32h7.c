/* STM32H743 and H753, supplied by their LDO. Revision Y stops at 400 MHz. */
#include "hal.h"

#define RCC_CR REGISTER(0x58024400)
#define RCC_CFGR REGISTER(0x58024410)
#define RCC_D1CFGR REGISTER(0x58024418)
#define RCC_D2CFGR REGISTER(0x5802441C)
#define RCC_D3CFGR REGISTER(0x58024420)
#define RCC_PLLCKSELR REGISTER(0x58024428)
#define RCC_PLLCFGR REGISTER(0x5802442C)
#define RCC_PLL1DIVR REGISTER(0x58024430)
#define RCC_D2CCIP2R REGISTER(0x58024454)
#define RCC_GPIO_ENR REGISTER(0x580244E0) /* AHB4ENR */
#define RCC_APB1ENR REGISTER(0x580244E8)  /* APB1LENR */
#define RCC_APB2ENR REGISTER(0x580244F0)
#define RCC_APB4ENR REGISTER(0x580244F4)
#define FLASH_ACR REGISTER(0x52002000)
#define PWR_CSR1 REGISTER(0x58024804)
#define PWR_D3CR REGISTER(0x58024818)
#define SYSCFG_PWRCR REGISTER(0x5800042C)
#define DBGMCU_IDCODE REGISTER(0x5C001000)
#define AXI_TARG7_FN_MOD REGISTER(0x51008108)
#define GPIOA 0x58020000
#define USART1 0x40011000

enum { HSI_ON = BIT(0), HSI_READY = BIT(2), SWITCH_BITS = 3, SWITCH_HSI = 0, SWITCH_PLL = 3 };
enum { LATENCY_MASK = 15, USART1_CLOCK = BIT(4) };

#include "stm32.h"

/* RAM must not be written until the supply has been chosen, so this keeps to registers. It chooses
 * the LDO in PWR_CR3, which also locks the choice, and waits a while for PWR_CSR1's ACTVOSRDY. */
__attribute__((naked)) void hal_power_on(void) {
    __asm__("ldr r0, =0x58024800\n ldr r1, [r0, #0x0C]\n bic r1, #7\n orr r1, #2\n"
            "str r1, [r0, #0x0C]\n mov r2, #0x80000\n"
            "1: ldr r1, [r0, #0x04]\n tst r1, #1 << 13\n bne 2f\n subs r2, #1\n bne 1b\n"
            "2: bx lr\n .ltorg");
}

static bool raise_voltage(bool overdrive) {
    enum { READY = BIT(13) };
    if (!wait_set(&PWR_CSR1, READY)) return false;
    PWR_D3CR |= 3 << 14; /* scale 1 */
    if (!wait_set(&PWR_D3CR, READY)) return false;
    enable_peripheral(&RCC_APB4ENR, BIT(1)); /* SYSCFG */
    if (overdrive) enable_peripheral(&SYSCFG_PWRCR, BIT(0)); /* scale 0 */
    return wait_set(&PWR_D3CR, READY);
}

static bool start_clock(uint32_t mhz) {
    enum { M = 16, P = 2, INPUT_4_TO_8_MHZ = 2 << 2, P_ENABLE = BIT(16), WAIT_STATES = 4 };
    bool stopped = stop_pll();
    RCC_CR &= ~(3u << 3); /* HSI / 1 */
    RCC_D1CFGR = 8 | 4 << 4; /* the core / 1, AHB / 2, and then every APB / 2 */
    RCC_D2CFGR = 4 << 4 | 4 << 8;
    RCC_D3CFGR = 4 << 4;
    if (!stopped || !raise_voltage(mhz > 400)) return false;
    modify(&RCC_PLLCKSELR, 0x3F3, M << 4); /* from the HSI */
    modify(&RCC_PLLCFGR, 0x7000F, INPUT_4_TO_8_MHZ | P_ENABLE);
    modify(&RCC_PLL1DIVR, 0xFFFF, (mhz / 2 - 1) | (P - 1) << 9);
    return start_pll() && switch_to_pll(WAIT_STATES);
}

uint32_t hal_start(void) {
    bool revision_y = DBGMCU_IDCODE >> 16 < 0x2000;
    if (revision_y) AXI_TARG7_FN_MOD = 1; /* an erratum: overlapping reads of AXI SRAM go wrong */
    uint32_t mhz = revision_y && CLOCK_MHZ > 400 ? 400 : CLOCK_MHZ;
    uint32_t hz = (start_clock(mhz) ? mhz : 64) * MHZ;
    connect_pin(TX_PIN);
    connect_pin(RX_PIN);
    RCC_D2CCIP2R &= ~0x3Fu; /* every USART runs from its bus clock */
    start_usart(ROUNDED(hz / 4, UART_BAUD));
    return hz;
}
