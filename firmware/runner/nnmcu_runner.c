/* Serves nnmcu's wire protocol. It is C99 for GCC or Clang, and calls no library.
 *
 * The host speaks first, and repeats a request until it has the reply. Every command but RUN is
 * harmless to repeat, and RUN answers a repeat from its stored result. Each message is followed by
 * its CRC-32, and delimited as in SLIP (RFC 1055). */
#include <stddef.h>

#include "nnmcu_runner.h"

#define CRC_RESIDUE 0x2144DF1Cu /* the CRC of any message that ends in its own CRC */

enum { END = 0xC0, ESCAPE = 0xDB, ESCAPED_END = 0xDC, ESCAPED_ESCAPE = 0xDD };
enum { VERSION = 1, CRC_BYTES = 4, CHUNK_BYTES = 256, TIMED_LAYERS = 64, NO_LAYER = -1 };
enum { HELLO, RESET, WRITE, READ, RUN, ABOUT };
enum { OK = 0x80, FAULTED, REFUSED, RESTARTED };
enum { RUN_WHOLE, RUN_TIMING_LAYERS, RUN_UNTIL_LAYER };
enum { IS_NNMCUS_IMAGE = 1, LACKS_RAM = 2 };

static struct Request {
    struct { uint8_t version, code, unused[2]; uint32_t sequence; } header;
    union {
        struct { uint32_t buffer, offset, bytes; } transfer;
        struct { uint32_t mode; int32_t layer; uint32_t layers; } run;
    } as;
    uint8_t data[CHUNK_BYTES + CRC_BYTES];
} request;

static struct Result { uint32_t cycles, stack_bytes, layer_cycles[TIMED_LAYERS]; } result;
static const NnmcuPort *port;
static uint32_t (*count_cycles)(void);
static bool greeted, has_result, escaped;
static uint32_t received_bytes, result_sequence, layer_start;
static void *run_exit[5];

volatile int32_t nnmcu_layer; /* the emulator reads it too */

/* Frames */

static uint32_t crc32(uint32_t crc, const void *data, uint32_t bytes) {
    crc = ~crc;
    for (const uint8_t *byte = data; bytes--; byte++) {
        crc ^= *byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0xEDB88320u & -(crc & 1));
    }
    return ~crc;
}

/* Returns the length of the undamaged request that this byte ends, or else 0. */
static uint32_t receive(uint8_t byte) {
    if (byte == END) {
        uint32_t length = received_bytes;
        received_bytes = 0;
        escaped = false;
        if (length <= CRC_BYTES || length > sizeof request) return 0;
        return crc32(0, &request, length) == CRC_RESIDUE ? length - CRC_BYTES : 0;
    }
    if (byte == ESCAPE && !escaped) {
        escaped = true;
        return 0;
    }
    if (escaped) byte = byte == ESCAPED_END ? END : ESCAPE;
    escaped = false;
    if (received_bytes < sizeof request) ((uint8_t *)&request)[received_bytes] = byte;
    if (received_bytes <= sizeof request) received_bytes++;
    return 0;
}

static void send_escaped(const void *data, uint32_t bytes) {
    for (const uint8_t *byte = data; bytes--; byte++) {
        if (*byte == END || *byte == ESCAPE) port->write_byte(ESCAPE);
        port->write_byte(*byte == END ? ESCAPED_END : *byte == ESCAPE ? ESCAPED_ESCAPE : *byte);
    }
}

static void reply(uint8_t status, const void *payload, uint32_t bytes) {
    request.header.version = VERSION;
    request.header.code = status;
    uint32_t crc = crc32(crc32(0, &request.header, sizeof request.header), payload, bytes);
    port->write_byte(END);
    send_escaped(&request.header, sizeof request.header);
    send_escaped(payload, bytes);
    send_escaped(&crc, CRC_BYTES);
    port->write_byte(END);
}

/* Two loops of as many instructions, by which the host tells cycles from any other count. One is
 * 16,000 subtractions, and the other 16,000 loads of five words, which take every core longer. */

#if defined __ARM_ARCH_PROFILE && __ARM_ARCH_PROFILE == 'M'
#define CPUID (*(volatile uint32_t *)0xE000ED00)

static void subtract(void) {
    uint32_t steps = 16000;
    __asm__ volatile(".syntax unified\n 1: .rept 8\n subs %0, #1\n .endr\n bne 1b"
                     : "+l"(steps) : : "cc");
}

__attribute__((noinline)) static void load(void) {
    const void *words[5];
    words[0] = words; /* so that each load has to wait for the last */
    register uint32_t steps __asm__("r5") = 16000;
    register const void *address __asm__("r0") = words;
    __asm__ volatile(".syntax unified\n 1: .rept 7\n ldm r0, {r0-r4}\n .endr\n"
                     "subs %0, #8\n bne 1b"
                     : "+l"(steps), "+l"(address) : : "r1", "r2", "r3", "r4", "cc", "memory");
}
#else
#define CPUID 0
static void subtract(void) {}
static void load(void) {}
#endif

static uint32_t time_loop(void (*loop)(void)) {
    uint32_t least = ~0u;
    for (int attempt = 0; attempt < 3; attempt++) {
        uint32_t start = count_cycles();
        loop();
        uint32_t cycles = count_cycles() - start;
        if (cycles < least) least = cycles;
    }
    return least;
}

/* Commands */

static void hello(void) {
    uint32_t words[] = {0, 0, port->clock_hz, 0, time_loop(subtract)};
    if (port->image) {
        port->image->hash_flash(words);
        words[3] = port->image->chip_id;
    }
    greeted = true;
    reply(OK, words, sizeof words);
}

static void about(void) {
    uint32_t flags = port->image ? IS_NNMCUS_IMAGE : 0;
    if (port->image && *port->image->lacks_ram) flags |= LACKS_RAM;
    const uint32_t *digest = nnmcu_model_digest;
    uint32_t words[] = {digest[0], digest[1], flags, CPUID, time_loop(load)};
    reply(OK, words, sizeof words);
}

static void transfer(uint32_t data_bytes) {
    uint32_t offset = request.as.transfer.offset, bytes = request.as.transfer.bytes, size;
    uint8_t *buffer = nnmcu_buffer(request.as.transfer.buffer, &size);
    bool writes = request.header.code == WRITE;
    if (bytes > CHUNK_BYTES || offset > size || bytes > size - offset ||
        data_bytes != (writes ? bytes : 0)) {
        reply(REFUSED, NULL, 0);
    } else {
        for (uint32_t n = 0; n < data_bytes; n++) buffer[offset + n] = request.data[n];
        reply(OK, buffer + offset, bytes - data_bytes);
    }
}

__attribute__((noinline)) static void watch_layer(int32_t layer) {
    uint32_t now = count_cycles(), row = (uint32_t)nnmcu_layer - (uint32_t)request.as.run.layer;
    if (row < TIMED_LAYERS) result.layer_cycles[row] += now - layer_start;
    if (request.as.run.mode == RUN_UNTIL_LAYER && layer == request.as.run.layer)
        __builtin_longjmp(run_exit, 1);
    nnmcu_layer = layer;
    layer_start = count_cycles();
}

void nnmcu_trace(int layer) {
    if (request.as.run.mode == RUN_WHOLE) nnmcu_layer = layer;
    else watch_layer(layer);
}

static void infer(void) {
    uint32_t size;
    const uint8_t *input = nnmcu_buffer(NNMCU_FIRST_INPUT, &size);
    if (port->image) {
        result.cycles = port->image->infer(input, &result.stack_bytes);
    } else {
        uint32_t start = count_cycles();
        nnmcu_infer(input);
        result.cycles = count_cycles() - start;
    }
}

static bool has_faulted(void) { return port->image && port->image->fault->happened; }

static void report_fault(void) {
    const NnmcuFault *fault = port->image->fault;
    uint32_t words[] = {1, fault->pc, fault->status, fault->address, (uint32_t)nnmcu_layer};
    reply(FAULTED, words, sizeof words);
}

static void report_result(void) {
    uint32_t layers = request.as.run.layers;
    if (layers == 0 || layers > TIMED_LAYERS) layers = TIMED_LAYERS;
    if (request.as.run.mode != RUN_TIMING_LAYERS) layers = 0;
    reply(OK, &result, offsetof(struct Result, layer_cycles) + layers * sizeof(uint32_t));
}

static void run(void) {
    if (!has_result || request.header.sequence != result_sequence) {
        has_result = true;
        result_sequence = request.header.sequence;
        if (port->image) port->image->fault->happened = false;
        nnmcu_layer = NO_LAYER;
        for (int row = 0; row < TIMED_LAYERS; row++) result.layer_cycles[row] = 0;
        if (!__builtin_setjmp(run_exit)) infer();
    }
    if (has_faulted()) report_fault();
    else report_result();
}

static void reset(void) {
    nnmcu_clear_state();
    reply(OK, NULL, 0);
}

static uint32_t no_cycles(void) { return 0; }

void nnmcu_runner_start(const NnmcuPort *given) {
    port = given;
    count_cycles = port->cycles;
    if (!count_cycles) count_cycles = nnmcu_start_dwt() ? nnmcu_dwt_cycles : no_cycles;
    if (has_faulted()) report_fault();
    else if (!port->image) nnmcu_clear_state();
}

void nnmcu_runner_poll(void) {
    uint32_t length = 0;
    while (!length) {
        int byte = port->read_byte();
        if (byte < 0) return;
        length = receive((uint8_t)byte);
    }
    uint8_t command = request.header.code;
    if (length < offsetof(struct Request, data) || command >= OK) return; /* or an echo */
    if (request.header.version != VERSION || command > ABOUT) reply(REFUSED, NULL, 0);
    else if (command == HELLO) hello();
    else if (command == ABOUT) about();
    else if (!greeted) reply(RESTARTED, NULL, 0); /* the inputs and the state are lost */
    else if (command == RUN) run();
    else if (command == RESET) reset();
    else transfer(length - offsetof(struct Request, data));
}
