/* The RP2040's boot block. The ROM copies it to RAM and runs it if its CRC is right, which the
 * toolchain sees to. It maps the flash into memory and starts the firmware.
 *
 * Reads use four data lines if the flash has them enabled, as the Pico's W25Q16JV has from the
 * factory, and otherwise the plain command that every flash knows. */
#define CTRLR0 0x00
#define CTRLR1 0x04
#define SSIENR 0x08
#define BAUDR 0x14
#define SR 0x28
#define DR0 0x60
#define RX_SAMPLE_DLY 0xF0
#define SPI_CTRLR0 0xF4

#define READ_WORDS (31 << 16 | 3 << 8) /* frames of 32 bits, in EEPROM read mode */
#define QUAD_FRAMES (2 << 21)
#define QUAD_ADDRESS (4 << 11 | 8 << 2 | 1) /* 4 dummy clocks; 24 bits and a mode byte */
#define BYTE_COMMAND (2 << 8)
#define CONTINUOUS_MODE 0xA0

    .syntax unified
    .thumb
    .section .boot_block, "ax"

.macro put register, value
    ldr r0, =\value
    str r0, [r3, #\register]
.endm

    ldr r1, =0x40020000         /* PADS_QSPI */
    movs r0, #0x21              /* the clock: 8 mA, fast edges */
    str r0, [r1, #4]
    movs r0, #0x50              /* the data lines: inputs, without the Schmitt trigger's delay */
    str r0, [r1, #8]
    str r0, [r1, #12]
    str r0, [r1, #16]
    str r0, [r1, #20]

    ldr r3, =0x18000000         /* SSI */
    movs r4, #0
    movs r5, #1
    movs r6, #RX_SAMPLE_DLY
    adds r6, r3
    str r4, [r3, #SSIENR]
    str r4, [r3, #CTRLR1]       /* one frame for each read */
    str r5, [r6]
    movs r0, #4
    str r0, [r3, #BAUDR]
    put CTRLR0, 7 << 16         /* frames of 8 bits, both ways */
    str r5, [r3, #SSIENR]
    movs r0, #0x35              /* read status register 2 */
    bl transfer
    ldr r0, [r3, #DR0]
    ldr r0, [r3, #DR0]
    str r4, [r3, #SSIENR]
    lsrs r0, #2                 /* its quad enable bit */
    bcs quad

    put CTRLR0, READ_WORDS
    ldr r0, =0x03 << 24 | BYTE_COMMAND | 6 << 2
    b start

quad:
    movs r0, #2
    str r0, [r3, #BAUDR]
    put CTRLR0, READ_WORDS | QUAD_FRAMES
    ldr r0, =QUAD_ADDRESS | BYTE_COMMAND
    str r0, [r6, #SPI_CTRLR0 - RX_SAMPLE_DLY]
    str r5, [r3, #SSIENR]
    movs r0, #0xEB              /* after this one read, the flash expects addresses alone */
    str r0, [r3, #DR0]
    movs r0, #CONTINUOUS_MODE
    str r0, [r3, #DR0]
    bl drain
    str r4, [r3, #SSIENR]
    ldr r0, =CONTINUOUS_MODE << 24 | (QUAD_ADDRESS + 1) /* and all of it on four lines */

start:
    str r0, [r6, #SPI_CTRLR0 - RX_SAMPLE_DLY]
    str r5, [r3, #SSIENR]
    ldr r0, =nnmcu_start
    bx r0

transfer:
    str r0, [r3, #DR0]
    str r0, [r3, #DR0]
drain:
    movs r2, #1
    lsls r2, #16                /* the most tries */
1:  ldr r0, [r3, #SR]
    movs r1, #5
    ands r0, r1
    cmp r0, #4                  /* nothing left to send, and not busy */
    beq 2f
    subs r2, #1
    bne 1b
2:  bx lr

    .ltorg
    .org 256                    /* the last word is the CRC */
