/* What the STM32 families share. A family defines its registers and then includes this file.
 * All run their PLL from the internal oscillator (HSI), so no board needs a crystal. */
#pragma once

enum { PLL_ON = BIT(24), PLL_READY = BIT(25) };

static inline void enable_peripheral(volatile uint32_t *reg, uint32_t bits) {
    *reg |= bits;
    (void)*reg; /* its registers answer only two bus cycles later */
}

static inline bool select_clock(uint32_t source) {
    uint32_t mask = BIT(SWITCH_BITS) - 1;
    modify(&RCC_CFGR, mask, source);
    return wait_for(&RCC_CFGR, mask << SWITCH_BITS, source << SWITCH_BITS);
}

/* Leaves the core on the HSI with the PLL stopped, as it must be to be configured. */
static inline bool stop_pll(void) {
    RCC_CR |= HSI_ON;
    if (!wait_set(&RCC_CR, HSI_READY) || !select_clock(SWITCH_HSI)) return false;
    RCC_CR &= ~PLL_ON;
    return wait_for(&RCC_CR, PLL_READY, 0);
}

static inline bool start_pll(void) {
    RCC_CR |= PLL_ON;
    return wait_set(&RCC_CR, PLL_READY);
}

static inline bool set_wait_states(uint32_t wait_states) {
    modify(&FLASH_ACR, LATENCY_MASK, wait_states);
    return wait_for(&FLASH_ACR, LATENCY_MASK, wait_states);
}

static inline bool switch_to_pll(uint32_t wait_states) {
    if (set_wait_states(wait_states) && select_clock(SWITCH_PLL)) return true;
    select_clock(SWITCH_HSI);
    return false;
}

#ifdef FLASH_CACHES
/* They are emptied first, since the bootloader may just have rewritten the flash. */
static inline void enable_flash_caches(void) {
    enum { PREFETCH = BIT(8), RESETS = FLASH_CACHES << 2 };
    FLASH_ACR &= ~FLASH_CACHES;
    FLASH_ACR |= RESETS;
    FLASH_ACR &= ~RESETS;
    FLASH_ACR |= FLASH_CACHES | PREFETCH;
}
#endif

#ifdef GPIOA
#define GPIO_MODER(pin) REGISTER(GPIOA + (pin) / 16 * 0x400)
#define GPIO_PUPDR(pin) REGISTER(GPIOA + (pin) / 16 * 0x400 + 0x0C)
#define GPIO_AFR(pin) REGISTER(GPIOA + (pin) / 16 * 0x400 + 0x20 + (pin) % 16 / 8 * 4)

static inline void connect_pin(uint32_t pin) {
    enum { PULL_UP = 1u, ALTERNATE = 2u };
    uint32_t pair = pin % 16 * 2, nibble = pin % 8 * 4;
    enable_peripheral(&RCC_GPIO_ENR, BIT(pin / 16));
    modify(&GPIO_AFR(pin), 15u << nibble, (uint32_t)PIN_FUNCTION << nibble);
    modify(&GPIO_PUPDR(pin), 3u << pair, (uint32_t)PULL_UP << pair);
    modify(&GPIO_MODER(pin), 3u << pair, (uint32_t)ALTERNATE << pair);
}
#endif

#define USART2 0x40004400
#define USART3 0x40004800

#ifdef OLD_USART /* F1 and F4. Reading the status and then the data clears an overrun. */
#define USART_SR REGISTER(UART + 0x00)
#define USART_RDR REGISTER(UART + 0x04)
#define USART_TDR REGISTER(UART + 0x04)
#define USART_BRR REGISTER(UART + 0x08)
#define USART_CR1 REGISTER(UART + 0x0C)
#define USART_CR2 REGISTER(UART + 0x10)
#define USART_CR3 REGISTER(UART + 0x14)
enum { USART_ENABLE = BIT(13), IGNORE_OVERRUN = 0 };
#else
#define USART_CR1 REGISTER(UART + 0x00)
#define USART_CR2 REGISTER(UART + 0x04)
#define USART_CR3 REGISTER(UART + 0x08)
#define USART_BRR REGISTER(UART + 0x0C)
#define USART_SR REGISTER(UART + 0x1C)
#define USART_RDR REGISTER(UART + 0x24)
#define USART_TDR REGISTER(UART + 0x28)
enum { USART_ENABLE = BIT(0), IGNORE_OVERRUN = BIT(12) };
#endif

enum { RECEIVER = BIT(2), TRANSMITTER = BIT(3), RX_NOT_EMPTY = BIT(5), TX_EMPTY = BIT(7) };

static inline void start_usart(uint32_t divisor) {
    if (UART == USART1) enable_peripheral(&RCC_APB2ENR, USART1_CLOCK);
    if (UART == USART2) enable_peripheral(&RCC_APB1ENR, BIT(17));
    if (UART == USART3) enable_peripheral(&RCC_APB1ENR, BIT(18));
    USART_CR1 &= ~USART_ENABLE; /* the frame format is locked while it runs */
    USART_CR1 = 0;
    USART_CR2 = 0;
    USART_CR3 = IGNORE_OVERRUN;
    USART_BRR = divisor;
    USART_CR1 = USART_ENABLE | RECEIVER | TRANSMITTER;
}

void hal_send(uint8_t byte) {
    if (wait_set(&USART_SR, TX_EMPTY)) USART_TDR = byte;
}

int hal_receive(void) { return USART_SR & RX_NOT_EMPTY ? (uint8_t)USART_RDR : -1; }
