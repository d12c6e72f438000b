/* STM32F401, F405, F407, F411 and F446, at 2.7 V or more. */
#include "hal.h"

#define RCC_CR REGISTER(0x40023800)
#define RCC_PLLCFGR REGISTER(0x40023804)
#define RCC_CFGR REGISTER(0x40023808)
#define RCC_GPIO_ENR REGISTER(0x40023830) /* AHB1ENR */
#define RCC_APB1ENR REGISTER(0x40023840)
#define RCC_APB2ENR REGISTER(0x40023844)
#define FLASH_ACR REGISTER(0x40023C00)
#define PWR_CR REGISTER(0x40007000)
#define PWR_CSR REGISTER(0x40007004)
#define GPIOA 0x40020000
#define USART1 0x40011000
#define OLD_USART
#define FLASH_CACHES (BIT(9) | BIT(10))

enum { HSI_ON = BIT(0), HSI_READY = BIT(1), SWITCH_BITS = 2, SWITCH_HSI = 0, SWITCH_PLL = 2 };
enum { LATENCY_MASK = 15, USART1_CLOCK = BIT(4) };

#include "stm32.h"

static bool enter_overdrive(void) {
    PWR_CR |= BIT(16); /* ODEN */
    if (!wait_set(&PWR_CSR, BIT(16))) return false;
    PWR_CR |= BIT(17); /* ODSWEN */
    return wait_set(&PWR_CSR, BIT(17));
}

static bool start_clock(void) {
    /* From 1 MHz, since an F401 needs N to be 192 or more. */
    enum { M = 16, P = CLOCK_MHZ < 96 ? 4 : 2, N = CLOCK_MHZ * P, Q = 9 };
    bool stopped = stop_pll();
    modify(&RCC_CFGR, 0xFCF0, 5 << 10 | 4 << 13); /* AHB / 1, APB1 / 4, APB2 / 2 */
    if (!stopped) return false;
    enable_peripheral(&RCC_APB1ENR, BIT(28)); /* PWR */
    modify(&PWR_CR, 3 << 14, CLOCK_MHZ > 84 ? 3 << 14 : 2 << 14); /* voltage scale 1 or 2 */
    modify(&RCC_PLLCFGR, 0x0F437FFF, M | N << 6 | (P / 2 - 1) << 16 | Q << 24);
    if (!start_pll() || (CLOCK_MHZ > 168 && !enter_overdrive())) return false;
    return switch_to_pll((CLOCK_MHZ - 1) / 30);
}

uint32_t hal_start(void) {
    uint32_t hz = (start_clock() ? CLOCK_MHZ : 16) * MHZ;
    enable_flash_caches();
    connect_pin(TX_PIN);
    connect_pin(RX_PIN);
    start_usart(ROUNDED(hz / (UART == USART1 ? 2 : 4), UART_BAUD));
    return hz;
}
