/* The toolchain puts FLASH_START, RAM_START, RAM_END, MODEL_RAM_END and MOST_STACK ahead of this
 * text, and checks the sizes afterwards.
 *
 * The stack lies at the very start of RAM, and the arena at the very end of RAM or of the DTCM, so
 * that overrunning either one faults instead of changing other data. The runner's variables follow
 * the stack, where it can still answer if the chip has less RAM than its profile says. */
ENTRY(nnmcu_start)

SECTIONS {
    /* One section, so that every loader writes every byte that the firmware's hash covers. */
    .text FLASH_START : {
        nnmcu_image = .;
        KEEP(*(.boot_block))
        nnmcu_vectors = .;
        KEEP(*(.vectors))
        runner.o(.text* .rodata*)
        nnmcu_code = .;
        *(.text*)
        nnmcu_code_end = .;
        . = ALIGN(1024); /* to pages of their own, where the cycle estimate can watch each read */
        nnmcu_constants = .;
        *(.rodata*)
        . = ALIGN(8);
        nnmcu_data_image = .;
    }
    nnmcu_image_end = nnmcu_data_image + SIZEOF(.data);

    .runner (RAM_START + MIN(MOST_STACK, RAM_END - RAM_START - SIZEOF(.runner) -
             (MODEL_RAM_END == RAM_END ? SIZEOF(.data) + SIZEOF(.bss) : 0))) (NOLOAD) : {
        nnmcu_stack_end = .;
        runner.o(.bss .bss.* COMMON)
        . = ALIGN(8);
        nnmcu_runner_end = .;
    }

    .data (MODEL_RAM_END - SIZEOF(.bss) - SIZEOF(.data)) : AT(nnmcu_data_image) {
        nnmcu_data = .;
        *(.data*)
        . = ALIGN(8);
    }
    .bss (MODEL_RAM_END - SIZEOF(.bss)) (NOLOAD) : {
        nnmcu_bss = .;
        *(.bss .bss.* COMMON)
        . = ALIGN(8);
        nnmcu_bss_end = .;
        *(.noinit)
        nnmcu_ram_end = .;
    }

    /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }

    nnmcu_stack = RAM_START;
}
