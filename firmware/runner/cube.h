
/* STM32Cube. After main has set up a UART, call `nnmcu_serve_uart(&huart2)`, which never returns.
 * Include this header after main.h. */
#if !defined NNMCU_RUNNER_CUBE_H && defined HAL_UART_MODULE_ENABLED
#define NNMCU_RUNNER_CUBE_H

static UART_HandleTypeDef *nnmcu_uart;

static inline int nnmcu_uart_read(void) {
    uint8_t byte;
    if (__HAL_UART_GET_FLAG(nnmcu_uart, UART_FLAG_ORE)) __HAL_UART_CLEAR_OREFLAG(nnmcu_uart);
    if (!__HAL_UART_GET_FLAG(nnmcu_uart, UART_FLAG_RXNE)) return -1;
    return HAL_UART_Receive(nnmcu_uart, &byte, 1, 1) == HAL_OK ? byte : -1;
}

static inline void nnmcu_uart_write(uint8_t byte) { HAL_UART_Transmit(nnmcu_uart, &byte, 1, 100); }

/* Cortex-M0 and M0+ have no cycle counter, but the HAL's SysTick counts cycles between ticks. */
static inline uint32_t nnmcu_systick_cycles(void) {
    uint32_t ticks, count;
    do { /* again if a tick came between the reads, or is still to be counted */
        ticks = HAL_GetTick();
        count = SysTick->VAL;
    } while (SCB->ICSR & SCB_ICSR_PENDSTSET_Msk || ticks != HAL_GetTick());
    return ticks * (SysTick->LOAD + 1) + (count ? SysTick->LOAD + 1 - count : 0);
}

static inline void nnmcu_serve_uart(UART_HandleTypeDef *uart) {
    static NnmcuPort port;
    nnmcu_uart = uart;
    port.read_byte = nnmcu_uart_read;
    port.write_byte = nnmcu_uart_write;
    port.cycles = nnmcu_start_dwt() ? nnmcu_dwt_cycles : nnmcu_systick_cycles;
    port.clock_hz = SystemCoreClock;
    nnmcu_runner_start(&port);
    for (;;) nnmcu_runner_poll();
}

#endif
