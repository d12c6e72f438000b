/* Serves nnmcu's wire protocol, which docs/boards.md describes. The host speaks first, and
 * repeats a request until it has the reply. Every command but RUN is harmless to repeat, and RUN
 * answers a repeat from its stored result. */
#include <stddef.h>

#include "frame.h"
#include "hal.h"
#include "model_glue.h"
#include "startup.h"

#define STACK_PAINT 0xA5C3E187u

enum { VERSION = 1, CHUNK_BYTES = 256, TIMED_LAYERS = 64, NO_LAYER = -1 };
enum { HELLO, RESET, WRITE, READ, RUN };
enum { OK = 0x80, FAULTED, REFUSED, RESTARTED };
enum { RUN_WHOLE, RUN_TIMING_LAYERS, RUN_UNTIL_LAYER };

typedef struct { uint8_t version, code, unused[2]; uint32_t sequence; } Header;

static struct Request {
    Header header;
    union {
        struct { uint32_t buffer, offset, bytes; };
        struct { uint32_t mode; int32_t layer; };
    };
    uint8_t data[CHUNK_BYTES + CRC_BYTES];
} request;

static struct Result { uint32_t cycles, stack_bytes, layer_cycles[TIMED_LAYERS]; } result;
static bool greeted, has_result;
static uint32_t result_sequence, layer_start;
static void *run_exit[5];

volatile int32_t nnmcu_layer = NO_LAYER; /* the emulator reads it too */

static void reply(uint8_t status, const void *payload, uint32_t bytes) {
    request.header.version = VERSION;
    request.header.code = status;
    frame_send(&request.header, sizeof request.header, payload, bytes);
}

/* The count for 16,000 dependent steps, by which the host tells a chip from an emulator. */
static uint32_t time_known_loop(void) {
    uint32_t least = ~0u;
    for (int attempt = 0; attempt < 3; attempt++) {
        uint32_t steps = 16000, start = timer_cycles();
        __asm__ volatile(".syntax unified\n 1: .rept 8\n subs %0, #1\n .endr\n bne 1b"
                         : "+l"(steps) : : "cc");
        uint32_t cycles = timer_cycles() - start;
        if (cycles < least) least = cycles;
    }
    return least;
}

/* The hash is of the flash as it is, so an image that was only partly written is not taken for
 * the one before it, nor for the one after. */
static void hello(void) {
    uint32_t mixed = 0, sum = 0;
    for (const uint32_t *word = nnmcu_image; word < nnmcu_image_end; word++) {
        mixed = ((mixed << 13 | mixed >> 19) ^ *word) * 0x9E3779B1u;
        sum += mixed;
    }
    uint32_t about[] = {mixed, sum, nnmcu_clock_hz, CHIP_ID, time_known_loop()};
    greeted = true;
    reply(OK, about, sizeof about);
}

static void transfer(uint32_t data_bytes) {
    bool writes = request.header.code == WRITE;
    uint32_t size;
    uint8_t *buffer = nnmcu_buffer(request.buffer, &size);
    if (request.bytes > CHUNK_BYTES || request.offset > size ||
        request.bytes > size - request.offset || data_bytes != (writes ? request.bytes : 0)) {
        reply(REFUSED, NULL, 0);
    } else {
        for (uint32_t n = 0; n < data_bytes; n++) buffer[request.offset + n] = request.data[n];
        reply(OK, buffer + request.offset, request.bytes - data_bytes);
    }
}

__attribute__((noinline)) static void watch_layer(int32_t layer) {
    uint32_t now = timer_cycles(), row = (uint32_t)nnmcu_layer - (uint32_t)request.layer;
    if (row < TIMED_LAYERS) result.layer_cycles[row] += now - layer_start;
    if (request.mode == RUN_UNTIL_LAYER && layer == request.layer) __builtin_longjmp(run_exit, 1);
    nnmcu_layer = layer;
    layer_start = timer_cycles();
}

void nnmcu_trace(int layer) {
    if (request.mode == RUN_WHOLE) nnmcu_layer = layer;
    else watch_layer(layer);
}

static void infer(void) {
    uint32_t size, *stack_pointer;
    const uint8_t *input = nnmcu_buffer(BUFFER_FIRST_INPUT, &size);
    __asm__ volatile("mov %0, sp" : "=r"(stack_pointer));
    for (volatile uint32_t *word = nnmcu_stack; word < stack_pointer; word++) *word = STACK_PAINT;

    uint32_t start = timer_cycles();
    nnmcu_infer(input);
    result.cycles = timer_cycles() - start;

    volatile uint32_t *deepest = nnmcu_stack;
    while (deepest < stack_pointer && *deepest == STACK_PAINT) deepest++;
    result.stack_bytes = (uint32_t)(stack_pointer - deepest) * sizeof *deepest;
    /* On some chips, the addresses below RAM ignore writes instead of faulting. */
    if (deepest == nnmcu_stack) nnmcu_fault = (Fault){true, 0, STACK_OVERFLOWED, 0};
}

static void report_run(void) {
    if (nnmcu_fault.happened) {
        struct { Fault fault; int32_t layer; } where = {nnmcu_fault, nnmcu_layer};
        reply(FAULTED, &where, sizeof where);
    } else {
        bool timed_layers = request.mode == RUN_TIMING_LAYERS;
        reply(OK, &result, timed_layers ? sizeof result : offsetof(struct Result, layer_cycles));
    }
}

static void run(void) {
    if (!has_result || request.header.sequence != result_sequence) {
        has_result = true;
        result_sequence = request.header.sequence;
        nnmcu_fault.happened = false;
        nnmcu_layer = NO_LAYER;
        for (int row = 0; row < TIMED_LAYERS; row++) result.layer_cycles[row] = 0;
        if (!__builtin_setjmp(run_exit)) infer();
    }
    report_run();
}

_Noreturn void nnmcu_serve(void) {
    if (nnmcu_fault.happened) report_run();
    for (;;) {
        uint32_t length = frame_receive((uint8_t *)&request, sizeof request);
        uint8_t command = request.header.code;
        if (length < offsetof(struct Request, data) || command >= OK) continue; /* or an echo */
        if (request.header.version != VERSION || command > RUN) reply(REFUSED, NULL, 0);
        else if (command == HELLO) hello();
        else if (!greeted) reply(RESTARTED, NULL, 0); /* the inputs and the state are lost */
        else if (command == RUN) run();
        else if (command != RESET) transfer(length - offsetof(struct Request, data));
        else nnmcu_clear_state(), reply(OK, NULL, 0);
    }
}
