/* STM32F103. Its UARTs are on their default pins, and PIN_FUNCTION has no meaning. */
#include "hal.h"

#define RCC_CR REGISTER(0x40021000)
#define RCC_CFGR REGISTER(0x40021004)
#define RCC_APB2ENR REGISTER(0x40021018)
#define RCC_APB1ENR REGISTER(0x4002101C)
#define FLASH_ACR REGISTER(0x40022000)
#define GPIO_CR(pin) REGISTER(0x40010800 + (pin) / 16 * 0x400 + (pin) % 16 / 8 * 4)
#define GPIO_BSRR(pin) REGISTER(0x40010810 + (pin) / 16 * 0x400)
#define USART1 0x40013800
#define OLD_USART

enum { HSI_ON = BIT(0), HSI_READY = BIT(1), SWITCH_BITS = 2, SWITCH_HSI = 0, SWITCH_PLL = 2 };
enum { LATENCY_MASK = 7, USART1_CLOCK = BIT(14) };

#include "stm32.h"

static bool start_clock(void) {
    bool stopped = stop_pll();
    /* AHB / 1, APB1 / 2, APB2 / 1, and the PLL multiplies half of the HSI's 8 MHz. */
    modify(&RCC_CFGR, 0x3F3FF0, 4 << 8 | (CLOCK_MHZ / 4 - 2) << 18);
    FLASH_ACR |= BIT(4); /* prefetch */
    return stopped && start_pll() && switch_to_pll((CLOCK_MHZ - 1) / 24);
}

static void configure_pin(uint32_t pin, uint32_t mode) {
    enable_peripheral(&RCC_APB2ENR, BIT(2 + pin / 16));
    GPIO_BSRR(pin) = BIT(pin % 16); /* an input's pull is then upwards */
    modify(&GPIO_CR(pin), 15u << pin % 8 * 4, mode << pin % 8 * 4);
}

uint32_t hal_start(void) {
    enum { ALTERNATE_OUTPUT = 0xA, PULLED_INPUT = 0x8 };
    uint32_t hz = (start_clock() ? CLOCK_MHZ : 8) * MHZ;
    configure_pin(TX_PIN, ALTERNATE_OUTPUT);
    configure_pin(RX_PIN, PULLED_INPUT);
    start_usart(ROUNDED(hz / (UART == USART1 ? 1 : 2), UART_BAUD));
    return hz;
}
