/* STM32L4, and STM32L4+ above 80 MHz. */
#include "hal.h"

#define RCC_CR REGISTER(0x40021000)
#define RCC_CFGR REGISTER(0x40021008)
#define RCC_PLLCFGR REGISTER(0x4002100C)
#define RCC_GPIO_ENR REGISTER(0x4002104C) /* AHB2ENR */
#define RCC_APB1ENR REGISTER(0x40021058)  /* APB1ENR1 */
#define RCC_APB1ENR2 REGISTER(0x4002105C)
#define RCC_APB2ENR REGISTER(0x40021060)
#define RCC_CCIPR REGISTER(0x40021088)
#define FLASH_ACR REGISTER(0x40022000)
#define PWR_CR1 REGISTER(0x40007000)
#define PWR_CR2 REGISTER(0x40007004)
#define PWR_SR2 REGISTER(0x40007014)
#define PWR_CR5 REGISTER(0x40007080)
#define GPIOA 0x48000000
#define USART1 0x40013800
#define LPUART1 0x40008000
#define FLASH_CACHES (BIT(9) | BIT(10))

enum { HSI_ON = BIT(8), HSI_READY = BIT(10), SWITCH_BITS = 2, SWITCH_HSI = 1, SWITCH_PLL = 3 };
enum { LATENCY_MASK = 15, USART1_CLOCK = BIT(14) };

#include "stm32.h"

static bool start_clock(void) {
    enum { FROM_HSI = 2, M = 4, N = CLOCK_MHZ / 2, R_ENABLE = BIT(24) }; /* R is 2 */
    enum { BOOST = CLOCK_MHZ > 80, PRESCALERS = 0x3FF0, AHB_HALVED = 8 << 4 };
    enable_peripheral(&RCC_APB1ENR, BIT(28)); /* PWR */
    modify(&PWR_CR1, 3 << 9, 1 << 9);         /* voltage range 1 */
    bool ready = wait_for(&PWR_SR2, BIT(10), 0) && stop_pll();
    if (ready) {
        /* The step to a boosted clock must pass through half of it, for a microsecond. */
        modify(&RCC_CFGR, PRESCALERS, AHB_HALVED);
        if (BOOST) PWR_CR5 &= ~BIT(8); /* R1MODE */
        RCC_PLLCFGR = FROM_HSI | (M - 1) << 4 | N << 8 | R_ENABLE;
        ready = start_pll() && switch_to_pll((CLOCK_MHZ - 1) / (BOOST ? 20 : 16));
        for (volatile int delay = 0; delay < 100; delay++) {}
    }
    RCC_CFGR &= ~PRESCALERS;
    return ready;
}

uint32_t hal_start(void) {
    uint32_t hz = (start_clock() ? CLOCK_MHZ : 16) * MHZ;
    enable_flash_caches();
    if (TX_PIN / 16 == 6 || RX_PIN / 16 == 6) PWR_CR2 |= BIT(9); /* port G has its own supply */
    connect_pin(TX_PIN);
    connect_pin(RX_PIN);
    RCC_CCIPR &= ~0xFFFu; /* every UART runs from its bus clock */
    if (UART == LPUART1) enable_peripheral(&RCC_APB1ENR2, BIT(0));
    start_usart(UART == LPUART1 ? ROUNDED(hz * 32, UART_BAUD) * 8 : ROUNDED(hz, UART_BAUD));
    return hz;
}
