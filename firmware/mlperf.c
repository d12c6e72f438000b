/* Serves the serial protocol of the MLPerf Tiny benchmark, for its performance and accuracy modes.
 * A command is words that end in '%', and its reply is lines that end in "m-ready".
 *
 * The toolchain defines BENCHMARK, and for the runner's DATA, the model's INPUT and its OUTPUT
 * each a _TYPE, a _SCALE and a _ZERO_POINT; also INPUT_COUNT, OUTPUT_COUNT and, for an integer
 * input, INPUT_MIN and INPUT_MAX. */
#include "hal.h"
#include "startup.h"

#define REAL(kind, raw) (((float)(raw) - kind##_ZERO_POINT) * kind##_SCALE)

static union {
    DATA_TYPE values[INPUT_COUNT];
    uint8_t bytes[INPUT_COUNT * sizeof(DATA_TYPE)];
} data;
static uint32_t loaded_bytes;
static INPUT_TYPE input[INPUT_COUNT]; /* apart from the arena, since a run consumes the slot */
static uint64_t elapsed_cycles;

volatile int32_t nnmcu_layer;
void nnmcu_trace(int layer) { nnmcu_layer = layer; }

/* It must be called before the 32-bit timer comes round again. */
static void keep_time(void) { elapsed_cycles += timer_cycles() - (uint32_t)elapsed_cycles; }

static void print(const char *text) {
    while (*text) hal_send((uint8_t)*text++);
}

static void print_number(uint64_t value, uint32_t base, int least_digits) {
    if (value >= base || least_digits > 1) print_number(value / base, base, least_digits - 1);
    hal_send((uint8_t) "0123456789abcdef"[value % base]);
}

static void print_line(const char *before, uint64_t number, const char *after) {
    print(before);
    print_number(number, 10, 1);
    print(after);
    print("\r\n");
}

static void print_real(float value) {
    if (value < 0) print("-"), value = -value;
    if (!(value < 1e12f)) return print(value > 0 ? "inf" : "nan");
    uint64_t millionths = (uint64_t)(value * 1e6f + 0.5f);
    print_number(millionths / 1000000, 10, 1);
    print(".");
    print_number(millionths % 1000000, 10, 6);
}

static void print_time(uint64_t cycles) {
    print_line("m-lap-us-", cycles * 1000 / (nnmcu_clock_hz / 1000), "");
}

static void print_results(void) {
    uint32_t bytes;
    const OUTPUT_TYPE *output = (const void *)nnmcu_buffer(NNMCU_FIRST_INPUT + 1, &bytes);
    print("m-results-[");
#ifdef REPORTS_ERROR /* anomaly detection scores the mean squared error of the reconstruction */
    float sum = 0;
    for (int n = 0; n < OUTPUT_COUNT; n++) {
        float error = REAL(OUTPUT, output[n]) - REAL(DATA, data.values[n]);
        sum += error * error;
    }
    print_real(sum / OUTPUT_COUNT);
#else
    for (int n = 0; n < OUTPUT_COUNT; n++) print(n ? "," : ""), print_real(REAL(OUTPUT, output[n]));
#endif
    print("]\r\n");
}

static INPUT_TYPE to_input(float real) {
#ifdef INPUT_MIN
    float steps = real / INPUT_SCALE;
    if (!(steps > INPUT_MIN - INPUT_ZERO_POINT)) return INPUT_MIN;
    if (steps > INPUT_MAX - INPUT_ZERO_POINT) return INPUT_MAX;
    return (INPUT_TYPE)((int32_t)(steps + (steps < 0 ? -0.5f : 0.5f)) + INPUT_ZERO_POINT);
#else
    return real;
#endif
}

static void repeat(uint32_t count) {
    for (keep_time(); count--; keep_time()) nnmcu_infer(input);
}

static void infer(uint32_t count, uint32_t warmups) {
    if (!count) return print("e-[Inference iterations must be >0]\r\n");
    if (loaded_bytes < sizeof data) return print("e-[No whole input has been loaded]\r\n");
    for (int n = 0; n < INPUT_COUNT; n++) input[n] = to_input(REAL(DATA, data.values[n]));
    print_line("m-warmup-start-", warmups, "");
    repeat(warmups);
    print("m-warmup-done\r\n");
    print_line("m-infer-start-", count, "");
    keep_time();
    uint64_t start = elapsed_cycles; /* printed afterwards, so that the UART is not timed */
    repeat(count);
    print_time(start);
    print_time(elapsed_cycles);
    print("m-infer-done\r\n");
    print_results();
}

/* Whether the text starts with the word, which it is then moved past. */
static bool take_word(const char **text, const char *word) {
    const char *rest = *text;
    while (*word && *word == *rest) word++, rest++;
    if (*word || (*rest && *rest != ' ')) return false;
    *text = rest + (*rest == ' ');
    return true;
}

static uint32_t take_number(const char **text, uint32_t fallback) {
    uint32_t value = **text ? 0 : fallback;
    while (**text >= '0' && **text <= '9') value = 10 * value + (uint32_t)(*(*text)++ - '0');
    *text += **text == ' ';
    return value;
}

static int hex_digit(char letter) {
    if (letter >= '0' && letter <= '9') return letter - '0';
    letter |= 0x20;
    return letter >= 'a' && letter <= 'f' ? letter - 'a' + 10 : -1;
}

static void serve_buffer(const char *text) {
    if (take_word(&text, "load")) {
        bool fits = take_number(&text, 0) == sizeof data;
        loaded_bytes = 0;
        print_line(fits ? "m-[Expecting " : "e-[The input is ", sizeof data, " bytes]");
    } else if (take_word(&text, "print")) {
        for (uint32_t n = 0; n < loaded_bytes; n++) {
            print(n % 8 ? "-" : "m-buffer-");
            print_number(data.bytes[n], 16, 2);
            if (n % 8 == 7 || n + 1 == loaded_bytes) print("\r\n");
        }
    } else {
        for (; *text && loaded_bytes < sizeof data; text += 2) {
            int high = hex_digit(text[0]), low = hex_digit(text[1]);
            if (high < 0 || low < 0) return print("e-[Invalid hex digit]\r\n");
            data.bytes[loaded_bytes++] = (uint8_t)(high << 4 | low);
        }
        if (loaded_bytes == sizeof data) print("m-load-done\r\n");
    }
}

static void serve(const char *text) {
    if (nnmcu_lacks_ram) print("e-[The chip has less RAM than its profile says]\r\n");
    else if (take_word(&text, "name")) print("m-name-dut-[nnmcu]\r\n");
    else if (take_word(&text, "timestamp")) print_time(elapsed_cycles);
    else if (take_word(&text, "db")) serve_buffer(text);
    else if (take_word(&text, "results")) print_results();
    else if (take_word(&text, "profile"))
        print("m-profile-[ULPMark for tinyML Firmware V0.0.1]\r\nm-model-[" BENCHMARK "]\r\n");
    else if (take_word(&text, "help"))
        print("name, profile, timestamp, db load N, db HEX, db print, infer N W, results\r\n");
    else if (take_word(&text, "infer")) {
        uint32_t count = take_number(&text, 1);
        infer(count, take_number(&text, 10));
    } else print("e-[Unknown command]\r\n");
}

_Noreturn void nnmcu_serve(void) {
    static char command[128];
    if (nnmcu_fault.happened && !nnmcu_lacks_ram)
        print_line("e-[Fault in layer ", (uint32_t)nnmcu_layer, "]");
    else print("m-init-done\r\n");
    for (;;) {
        print("m-ready\r\n");
        uint32_t length = 0;
        for (int byte; (byte = hal_receive()) != '%'; keep_time())
            if (byte >= ' ' && byte <= '~' && length < sizeof command - 1) command[length++] = byte;
        command[length] = 0;
        serve(command);
    }
}
