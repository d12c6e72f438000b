/* STM32G0. */
#include "hal.h"

#define RCC_CR REGISTER(0x40021000)
#define RCC_CFGR REGISTER(0x40021008)
#define RCC_PLLCFGR REGISTER(0x4002100C)
#define RCC_GPIO_ENR REGISTER(0x40021034) /* IOPENR */
#define RCC_APB1ENR REGISTER(0x4002103C)  /* APBENR1 */
#define RCC_APB2ENR REGISTER(0x40021040)  /* APBENR2 */
#define RCC_CCIPR REGISTER(0x40021054)
#define FLASH_ACR REGISTER(0x40022000)
#define GPIOA 0x50000000
#define USART1 0x40013800
#define FLASH_CACHES BIT(9)

enum { HSI_ON = BIT(8), HSI_READY = BIT(10), SWITCH_BITS = 3, SWITCH_HSI = 0, SWITCH_PLL = 2 };
enum { LATENCY_MASK = 7, USART1_CLOCK = BIT(14) };

#include "stm32.h"

static bool start_clock(void) {
    enum { FROM_HSI = 2, M = 2, N = CLOCK_MHZ / 4, R = 2, R_ENABLE = BIT(28) };
    RCC_CR &= ~(7u << 11); /* HSI / 1 */
    bool stopped = stop_pll();
    RCC_CFGR &= ~0x7F00u; /* AHB / 1, APB / 1 */
    if (!stopped) return false;
    RCC_PLLCFGR = FROM_HSI | (M - 1) << 4 | N << 8 | R_ENABLE | (R - 1) << 29;
    return start_pll() && switch_to_pll((CLOCK_MHZ - 1) / 24);
}

uint32_t hal_start(void) {
    bool fast = start_clock();
    enable_flash_caches();
    connect_pin(TX_PIN);
    connect_pin(RX_PIN);
    RCC_CCIPR &= ~0x3Fu; /* every USART runs from the bus clock */
    start_usart(fast ? ROUNDED(CLOCK_MHZ * MHZ, UART_BAUD) : ROUNDED(16 * MHZ, UART_BAUD));
    return (fast ? CLOCK_MHZ : 16) * MHZ;
}
