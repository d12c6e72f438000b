/* STM32U575 and U585, with TrustZone off. */
#include "hal.h"

#define RCC_CR REGISTER(0x46020C00)
#define RCC_CFGR REGISTER(0x46020C1C) /* CFGR1 */
#define RCC_CFGR2 REGISTER(0x46020C20)
#define RCC_PLL1CFGR REGISTER(0x46020C28)
#define RCC_PLL1DIVR REGISTER(0x46020C34)
#define RCC_GPIO_ENR REGISTER(0x46020C8C) /* AHB2ENR1 */
#define RCC_AHB3ENR REGISTER(0x46020C94)
#define RCC_APB1ENR REGISTER(0x46020C9C) /* APB1ENR1 */
#define RCC_APB2ENR REGISTER(0x46020CA4)
#define RCC_CCIPR1 REGISTER(0x46020CE0)
#define FLASH_ACR REGISTER(0x40022000)
#define PWR_VOSR REGISTER(0x4602080C)
#define PWR_SVMCR REGISTER(0x46020810)
#define ICACHE_CR REGISTER(0x40030400)
#define ICACHE_SR REGISTER(0x40030404)
#define GPIOA 0x42020000
#define USART1 0x40013800

enum { HSI_ON = BIT(8), HSI_READY = BIT(10), SWITCH_BITS = 2, SWITCH_HSI = 1, SWITCH_PLL = 3 };
enum { LATENCY_MASK = 15, USART1_CLOCK = BIT(14) };

#include "stm32.h"

static bool start_clock(void) {
    enum { FROM_HSI = 2, M = 4, N = CLOCK_MHZ / 2, R = 2, R_ENABLE = BIT(18) };
    enum { RANGE_1 = 3 << 16, BOOST = BIT(18), BOOST_READY = BIT(14), RANGE_READY = BIT(15) };
    /* In the voltage range after a reset, even the HSI needs a wait state. */
    bool stopped = set_wait_states(4) && stop_pll();
    RCC_CFGR2 &= ~0x77Fu; /* AHB / 1, APB1 / 1, APB2 / 1 */
    if (!stopped) return false;
    RCC_PLL1CFGR = FROM_HSI | (M - 1) << 8 | R_ENABLE; /* it clocks the booster too */
    modify(&RCC_PLL1DIVR, 0x7F0001FF, (N - 1) | (R - 1) << 24);
    PWR_VOSR |= RANGE_1 | BOOST;
    if (!wait_set(&PWR_VOSR, RANGE_READY | BOOST_READY)) return false;
    return start_pll() && switch_to_pll((CLOCK_MHZ - 1) / 32);
}

uint32_t hal_start(void) {
    enable_peripheral(&RCC_AHB3ENR, BIT(2)); /* PWR */
    uint32_t hz = (start_clock() ? CLOCK_MHZ : 16) * MHZ;
    FLASH_ACR |= BIT(8);  /* prefetch */
    ICACHE_CR &= ~BIT(0); /* which empties it */
    if (wait_for(&ICACHE_SR, BIT(0), 0)) ICACHE_CR |= BIT(0);
    if (TX_PIN / 16 == 6 || RX_PIN / 16 == 6) PWR_SVMCR |= BIT(29); /* port G has its own supply */
    connect_pin(TX_PIN);
    connect_pin(RX_PIN);
    RCC_CCIPR1 &= ~0x3Fu; /* every USART runs from its bus clock */
    start_usart(ROUNDED(hz, UART_BAUD));
    return hz;
}
